"""Writes a program's loops and branches to a tape, where the compiler's schedule puts them."""

from collections.abc import Iterator
from contextlib import contextmanager

from alkajit.codegen.abi import Signature
from alkajit.codegen.schedule import Region, schedule_point
from alkajit.ir import Op, Program
from alkajit.ir.loops import Loop
from .nodes import NodeWriter
from .opcodes import NUMBERS, TapeOp

# Each yields the work that is nested in it, where that must be written. So no depth needs recursion.
_Work = Iterator["_Work"]
_STRUCTURAL = frozenset([Op.SELECT, Op.LOOP, Op.COUNTER, Op.CARRIED, Op.RESULT])


class ControlWriter:
    """Writes a whole program. As in a compiled kernel, a mask holds the lanes whose results count."""

    def __init__(self, program: Program, signature: Signature, writer: NodeWriter) -> None:
        operands = zip(program.inputs, signature.operands, strict=True)
        uniform = {number for number, array in operands if array is None or array.is_uniform}
        self._schedule = schedule_point(program, uniform)
        self._nodes, self._writer, self._tape = program.nodes, writer, writer.tape
        self._tape.uniform.update(set(range(len(program.nodes))) - self._schedule.varying)
        writer.regions = [region.nodes for region in self._schedule.within(self._schedule.levels[0])]
        self._waiting: dict[Region, list[int]] = {}  # the nodes not yet written, last first
        self._active: int | None = None  # the mask, unless all lanes count
        # The value of each slot, by the position of its loop's counter and its number.
        self._slots = {
            (self._nodes[at].args[0], self._nodes[at].number): at for at in program.positions(Op.CARRIED)
        }

    def write(self) -> None:
        pending = [self._before(len(self._nodes), self._schedule.levels[0])]
        while pending:
            if (inside := next(pending[-1], None)) is None:
                pending.pop()
            else:
                pending.append(inside)

    def _left(self, region: Region) -> list[int]:
        if region not in self._waiting:  # selects on one condition share their regions
            self._waiting[region] = region.nodes.copy()
        return self._waiting[region]

    def _before(self, end: int, region: Region) -> _Work:
        """Write the nodes of a region that precede `end` and have not been written yet."""
        waiting, run = self._left(region), []
        while waiting and waiting[-1] < end:
            node = self._nodes[position := waiting.pop()]
            if node.op not in _STRUCTURAL:
                run.append(position)
                continue
            self._writer.write(run)
            run = []
            if node.op is Op.SELECT:
                yield self._select(position)
                run.append(position)
            elif node.op is Op.LOOP:
                yield self._loop(position)
            elif node.op is Op.RESULT:
                slot = self._slots[Loop.of(self._nodes[node.args[0]].args).counter, node.number]
                self._tape.emit(self._tape.opcode(Op.FENCE, node.kind), position, (slot,))
                self._writer.store(position)
        self._writer.write(run)

    def _select(self, position: int) -> _Work:
        """Write a select's two sides, each behind a branch if it is worth one."""
        active, condition = self._active, self._nodes[position].args[0]
        for side, is_true in zip(self._schedule.inner[position], (True, False), strict=True):
            if not (waiting := self._left(side)) or waiting[-1] >= position:
                continue
            if not side.is_worth_a_branch:
                yield self._before(position, side)
                continue
            taken = condition if is_true else self._tape.apply(NUMBERS[Op.NOT], condition)
            self._active = taken if active is None else self._tape.apply(NUMBERS[Op.AND], active, taken)
            with self._narrowing(self._active), self._skipped_without(self._active):
                yield self._before(position, side)
            self._active = active

    def _loop(self, position: int) -> _Work:
        """Write a loop. Lanes that have finished or are inactive keep their values while the others go on."""
        tape, active, loop = self._tape, self._active, Loop.of(self._nodes[position].args)
        is_masked, one = position in self._schedule.varying, tape.integer(1)
        tape.integer(0, loop.counter)
        slots = [self._begin_slot(position, loop, number) for number in loop.slots]
        running = tape.value(not is_masked)
        if is_masked:
            everywhere = tape.integer(-1) if active is None else active
            self._active = tape.emit(NUMBERS[Op.AND], running, (everywhere, everywhere))
        with self._narrowing(running):
            top, first_use = len(tape.opcodes), len(tape.needed)
            if is_masked:
                within = self._tape.apply(NUMBERS[TapeOp.INT_BELOW], loop.counter, loop.trip_count)
                tape.emit_on(NUMBERS[Op.AND], running, (running, within))
            else:
                tape.emit(NUMBERS[TapeOp.INT_BELOW], running, (loop.counter, loop.trip_count))
            with self._skipped_without(running):
                yield self._before(position, self._schedule.inner[position][0])
                self._carry(loop, slots, running if is_masked else None)
                if loop.condition is not None:
                    tape.emit_on(NUMBERS[Op.AND], running, (running, loop.condition))
                tape.emit_on(NUMBERS[Op.INT_ADD], loop.counter, (loop.counter, one))
                tape.emit_on(NUMBERS[TapeOp.JUMP], tape.zero, c=top - len(tape.opcodes))
            tape.keep_through_loop(first_use)
        self._active = active

    def _begin_slot(self, position: int, loop: Loop[int], number: int) -> int:
        initial = loop.initial[number]
        is_uniform = self._schedule.varying.isdisjoint([position, initial, loop.next[number]])
        slot = self._slots.setdefault((loop.counter, number), self._tape.value(is_uniform))
        return self._tape.emit(self._tape.opcode(Op.FENCE, self._nodes[initial].kind), slot, (initial,))

    def _carry(self, loop: Loop[int], slots: list[int], running: int | None) -> None:
        """Set the slots for the next iteration. One that goes to another slot is copied before it is set."""
        tape, own, kind = self._tape, set(slots), self._nodes[loop.next[0]].kind
        copy, select = tape.opcode(Op.FENCE, kind), tape.opcode(Op.SELECT, kind)
        following = [tape.apply(copy, value) if value in own else value for value in loop.next]
        for slot, value in zip(slots, following, strict=True):
            if running is None:
                tape.emit_on(copy, slot, (value,))
            else:
                tape.emit_on(select, slot, (running, value, slot))

    @contextmanager
    def _narrowing(self, mask: int) -> Iterator[None]:
        """After the block, run the lanes again that a jump on this mask has left out."""
        if mask in self._tape.uniform:
            yield
            return
        saved = self._tape.emit(NUMBERS[TapeOp.ENTER], self._tape.value(is_uniform=True))
        yield
        self._tape.emit_on(NUMBERS[TapeOp.LEAVE], saved)

    @contextmanager
    def _skipped_without(self, mask: int) -> Iterator[None]:
        """Jump over the block if the mask holds no lane."""
        jump = len(self._tape.opcodes)
        self._tape.emit_on(NUMBERS[TapeOp.JUMP_IF_NONE], mask)
        yield
        self._tape.land(jump)
