"""Emits the LLVM code for one point, or one vector of points. It is the same on every target."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from alkajit.ir import Kind, Node, Op, Program
from alkajit.ir.analysis.sensitivity import may_approximate
from alkajit.ir.constants import counting_limit
from alkajit.ir.loops import Loop
from alkajit.optimize.expand import expansion
from .elements import FLOAT64, convert
from .indexing.arithmetic import leaf_value
from .indexing.batches import Batches
from .llvm.operators import Lowering, Number
from .llvm.parts import KernelWriter
from .llvm.values import I32, I64, ONE, ZERO, Type, Value
from .llvm.writer import FunctionWriter
from .lookups import Table, fixed_table, look_up
from .math.powers import corrected_power, power_correction
from .partition import Partition, partition
from .schedule import Region, Schedule, schedule
from .target_hooks import TargetHooks, emit_operation
from .unrolling import fast_versions, is_cold_or_remainder
from .vector_loads import load_adjacent
from .versions import versions

Store = Callable[[int, Value], object]  # gets an output's number and value
PAIRED = (Op.SIN, Op.COS)  # one lowering gives both, in this order
_REALS = (Kind.REAL, Kind.DOUBLE)
_CONST, _POW = Op.CONST, Op.POW  # an enum is slow to give its members
_NESTING = frozenset({Op.SELECT, Op.LOOP})  # they have regions inside them


def _precision(dtype: np.dtype[Any], kind: Kind) -> np.dtype[Any]:
    return FLOAT64 if kind is Kind.DOUBLE else dtype


Read = Callable[[int], Value | Table]  # gets an input's number
# Gets the position of the level's next node, and the values so far. It may replace them by equal ones.
Before = Callable[[int, dict[int, Value]], object]


class Body:
    """Emits a scheduled program's nodes. Call `emit_level` once inside each loop of the kernel's nest."""

    def __init__(
        self,
        writer: FunctionWriter,
        program: Program,
        schedule: Schedule,
        dtype: np.dtype[Any],
        hooks: TargetHooks,
    ) -> None:
        self._writer = writer
        self._program = program
        self._schedule = schedule
        self._levels = iter(schedule.levels)
        self._dtype = dtype
        self._precision = functools.partial(_precision, dtype)
        self._real_types = {kind: Type.of(self._precision(kind), hooks.lanes) for kind in _REALS}
        self._hooks = hooks
        self._read: Read | None = None
        self._tables: dict[int, Table] = {}
        self._values: dict[int, Value] = {}
        self._carried: dict[int, list[Value]] = {}  # by the position of the counter
        self._results = defaultdict(list)  # by the position of the loop
        for position in program.positions(Op.RESULT):
            self._results[program.nodes[position].args[0]].append(position)
        self._waiting: dict[Region, list[int]] = {}  # the nodes not yet emitted, last first
        self._uses_left = list(program.use_counts)
        self._emitted: list[int] = []
        self._unread: dict[int, Value] = {}  # real results since the last library call that nothing uses yet
        self._active: Value | None = None  # the lanes whose results count, if not all
        self._fast_versions = fast_versions(program, schedule, hooks.max_unrolled_cost)
        self._assumed: set[int] = set()  # the look-ups known to be in bounds, and conditions known to be true
        self._adjacent: dict[int, list[int]] = {}  # as in the `FastVersion` that is being emitted
        self._is_fallback = False  # whether this loop runs only where the checks of its fast version fail
        inline = self._choose_lowerings()
        shared = hooks.share(program, schedule, dtype, hooks, inline) if hooks.share else {}
        self._lowerings = {**inline, **shared}
        self._versions = versions(program, dtype)
        self._parts = (
            partition(program, schedule, writer.limits, shared)
            if isinstance(writer, KernelWriter)
            else Partition()
        )
        self._sincos_partners = self._find_partners()
        self._batches = Batches(
            writer, program, schedule, hooks.lanes, self._precision, self._values, self._tables
        )

    def emit_level(
        self,
        read: Read,
        store: Store | None = None,
        active: Value | None = None,
        before: Before | None = None,
    ) -> None:
        """Emit the nodes of the next loop level. With `store`, store each output once it is computed."""
        self._read = read
        self._active = active
        outputs_at = defaultdict(list)
        for number, position in enumerate(self._program.outputs if store else ()):
            outputs_at[position].append(number)

        def store_outputs(numbers: Iterable[int]) -> None:
            assert store
            for number in self._writer.each_in_parts(numbers):
                store(number, self._values[self._program.outputs[number]])

        def level() -> Iterator[int]:
            for position in self._in_parts(reversed(next(self._levels).nodes)):
                if before:
                    before(position, self._values)
                yield position
                if position in outputs_at:
                    store_outputs(outputs_at.pop(position))

        self._emit_all(level())
        if store:
            store_outputs(itertools.chain(*outputs_at.values()))
        else:
            self._batches.hoist()

    def _emit_all(self, run: Iterator[int]) -> None:
        """Emit a run of nodes. A select or a loop yields the nodes inside it, where it needs them emitted."""
        nodes, pending = self._program.nodes, [run]
        while pending:
            for position in pending[-1]:
                if (node := nodes[position]).op in _NESTING:
                    pending.append(self._emit_nesting(position, node))
                    break
                self._emit(position, node)
            else:
                pending.pop()

    def _in_parts(self, run: Iterable[int]) -> Iterator[int]:
        """Yield a run of nodes to emit, and begin and end the parts that it is cut into."""
        writer, (firsts, lasts) = self._writer, self._parts
        for position in run:
            if position in firsts:
                assert isinstance(writer, KernelWriter)
                writer.begin_part()
                self._unread = {}
            yield position
            if position in lasts:
                assert isinstance(writer, KernelWriter)
                writer.end_part()
                self._unread = {}

    def _choose_lowerings(self) -> dict[int, Lowering]:
        """Choose each node's inline lowering. It is approximate only where the rounding may change."""
        program, hooks, chosen = self._program, self._hooks, {}
        approximate = may_approximate(program)
        elements = {kind: type.element for kind, type in self._real_types.items()}
        tables = (*hooks.lowerings.values(), *hooks.approximations.values())
        for position in program.positions(*{op for table in tables for op in table}):
            op, _, _, kind = program.nodes[position]
            is_approximate = position in approximate  # so floor(6 / 3) stays 2
            if lowering := hooks.lowering(op, elements.get(kind, ""), is_approximate):
                chosen[position] = lowering
        return chosen

    def _find_partners(self) -> dict[int, int]:
        """Map each sine or cosine to the other of its sincos pair, if its region dominates the other's."""
        nodes, schedule, pairs = self._program.nodes, self._schedule, defaultdict(list)
        paired = self._lowerings.keys() & self._program.positions(*PAIRED)
        for region in {*schedule.levels, *itertools.chain(*schedule.inner.values())}:
            for position in filter(paired.__contains__, region.nodes):
                pairs[nodes[position].args, self._lowerings[position]].append((position, region))
        return {
            position: partner
            for pair in pairs.values()
            for (position, region), (partner, other_region) in itertools.permutations(pair, 2)
            if region.around(other_region) is region
        }

    def _emit_nesting(self, position: int, node: Node) -> Iterator[int]:
        yield from self._select(position, node) if node.op is Op.SELECT else self._loop(position, node)
        self._note_emitted(position, node, is_new=True)

    def _emit(self, position: int, node: Node) -> None:
        is_new = position not in self._values
        if node.op is _CONST:
            self._values[position] = self._constant(position, node)
            return
        if node.op.spec.is_function:
            if is_new:  # a sine gives a value to its cosine
                self._compute(position, node)
        elif node.op is Op.INPUT:
            assert self._read
            if isinstance(value := self._read(node.number), Table):
                self._tables[position] = value
            else:
                self._values[position] = self._writer.with_element(value, self._type(position, node))
        elif node.op is Op.COUNTING_LIMIT:
            limit = counting_limit(self._precision(node.kind))
            self._values[position] = self._type(position, node).constant(limit)
        elif node.op in (Op.CONSTANTS, Op.SCALARS):
            look_ups = map(self._program.nodes.__getitem__, self._program.positions(Op.LOOKUP))
            is_double = any(user.kind is Kind.DOUBLE for user in look_ups if user.args[0] == position)
            dtype = FLOAT64 if is_double else self._dtype
            self._tables[position] = fixed_table(self._writer, node, dtype, self._hooks.pointer)
        elif node.op is Op.CARRIED:
            self._values[position] = self._carried[node.args[0]][node.number]
        elif node.op is Op.TO_INDEX:
            operand, real = self._program.nodes[node.args[0]], self._values[node.args[0]]
            self._values[position] = leaf_value(self._writer, operand, real, self._lanes_of(position))
        elif node.op is Op.FROM_INDEX:
            self._values[position] = self._batches.as_real(node.args[0], self._type(position, node))
        elif node.kind is Kind.INDEX:
            return  # each batch of look-ups computes it, so its operands stay live
        elif position in self._batches.members:
            self._look_up_batch(position)
        elif node.op is Op.LOOKUP and is_new:
            self._values[position] = self._look_up(position, node)
        elif is_new:  # a loop gives values to its counter and results
            self._compute(position, node)
        self._note_emitted(position, node, is_new)

    def _note_emitted(self, position: int, node: Node, is_new: bool) -> None:
        for arg in node.args:
            self._uses_left[arg] -= 1
        if is_new and position in self._values:
            self._emitted.append(position)

    def _before(self, position: int, region: Region) -> Iterator[int]:
        """Yield the nodes of a region that precede `position` and have not been emitted yet."""
        if region not in self._waiting:  # selects on one condition share their regions
            self._waiting[region] = region.nodes.copy()
        waiting = self._waiting[region]
        while waiting and waiting[-1] < position:
            yield waiting.pop()

    def _constant(self, position: int, node: Node) -> Value:
        constant, type = node.constant, self._type(position, node)
        assert constant is not None
        is_real = node.kind in _REALS
        return type.constant(constant.rounded(self._precision(node.kind)) if is_real else int(constant))

    def _compute(self, position: int, node: Node) -> None:
        writer, spec, type = self._writer, node.op.spec, self._type(position, node)
        operands = []
        for arg in node.args:
            self._unread.pop(arg, None)
            operands.append(writer.with_lanes(self._values[arg], type.lanes))
        if spec.is_call:
            self._pin_unread()
        writer.is_cold = self._is_fallback or position in self._schedule.cold
        if position in self._lowerings:
            value = self._apply_lowering(position, operands)
        elif spec.expansion and not (spec.libm_name and self._hooks.has_libdevice):
            value = self._call_expansion(position, node, operands)
        else:
            value = emit_operation(writer, node.op, operands, type, self._hooks)
        exponent = self._program.nodes[node.args[1]].constant if node.op is _POW else None
        if correction := exponent and power_correction(exponent, self._precision(node.kind)):
            value = corrected_power(Number(writer, value), *correction).value
        writer.is_cold = False
        self._values[position] = value
        if node.kind in _REALS:
            self._unread[position] = value

    def _call_expansion(self, position: int, node: Node, operands: Sequence[Value]) -> Value:
        constants, dtype = self._versions[position], self._precision(node.kind)

        def write(writer: FunctionWriter, *parameters: Value) -> Value:
            program, results = expansion(node.op, constants, dtype), list[Value]()
            scheduled = schedule(program, dict.fromkeys(program.inputs, 1), 2)
            body = Body(writer, program, scheduled, dtype, self._hooks)
            body.emit_level(parameters.__getitem__)
            body.emit_level(parameters.__getitem__, lambda _, value: results.append(value))
            return results[0]

        varying = (operand for operand, constant in zip(operands, constants, strict=True) if constant is None)
        key = node.op, repr(constants), dtype
        return self._writer.call_helper(key, node.op.name.lower(), None, write, *varying)

    def _apply_lowering(self, position: int, operands: Sequence[Value]) -> Value:
        nodes = self._program.nodes
        result = self._lowerings[position](*(Number(self._writer, operand) for operand in operands))
        if nodes[position].op not in PAIRED:
            return result.value
        if (partner := self._sincos_partners.get(position)) is not None and partner not in self._values:
            self._values[partner] = result.half(PAIRED.index(nodes[partner].op)).value
            self._unread[partner] = self._values[partner]
            self._emitted.append(partner)
        return result.half(PAIRED.index(nodes[position].op)).value

    def _type(self, position: int, node: Node) -> Type:
        if real := self._real_types.get(node.kind):
            return real
        return (
            Type("i64", self._lanes_of(position)) if node.kind is Kind.INT else Type("i1", self._hooks.lanes)
        )

    def _lanes_of(self, position: int) -> int:
        """Return the vector width of an integer or look-up node, or 0 if it is uniform across lanes."""
        return self._hooks.lanes if position in self._schedule.varying else 0  # uniform: a single load

    def _pin_unread(self) -> None:
        while self._hooks.pin and self._unread:
            self._hooks.pin(self._writer, self._unread.popitem()[1])

    def _select(self, position: int, node: Node) -> Iterator[int]:
        writer, active, condition = self._writer, self._active, self._values[node.args[0]]
        if node.args[0] in self._assumed:
            yield from self._in_parts(self._before(position, self._schedule.inner[position][0]))
            self._values[position] = self._values[node.args[1]]
            return
        for side, is_true in zip(self._schedule.inner[position], (True, False), strict=True):
            side_nodes = self._before(position, side)
            if not side.is_worth_a_branch or (first := next(side_nodes, None)) is None:
                yield from self._in_parts(side_nodes)
                continue
            self._pin_unread()
            taken = condition if is_true else writer.binary("xor", condition, condition.type.constant(1))
            start = len(self._emitted)
            with writer.only_if(writer.any(self._restrict(taken))) as merged:
                yield from self._in_parts(itertools.chain([first], side_nodes))
                self._emitted[start:] = live = [at for at in self._emitted[start:] if self._uses_left[at]]
                merged += [self._values[at] for at in live]
            self._values.update(zip(live, merged, strict=True))
            self._active, self._unread = active, {}
        self._compute(position, node)

    def _loop(self, position: int, node: Node) -> Iterator[int]:
        """Emit a loop. Lanes that have finished or are inactive keep their values while the others go on.

        Its fast version, if it has one, comes first. The loop as written runs the iterations that are left,
        which are all of them if a check fails.
        """
        writer, active, loop = self._writer, self._active, Loop.of(node.args)
        counts = longest = self._values[loop.trip_count]
        if counts.type.lanes:
            counts = writer.select(active, counts, counts.type.constant(0)) if active else counts
            longest = writer.call(I64, f"llvm.vector.reduce.umax.{counts.type.mangled}", [counts])
        self._pin_unread()
        start, carried = ZERO, [self._values[arg] for arg in loop.initial]
        if fast := self._fast_versions.get(position):
            start, carried = yield from self._fast_loop(position, counts, longest, carried)
        if loop.condition is not None and self._hooks.lanes:  # the mask of the lanes that still run
            carried = [*carried, active or Type("i1", self._hooks.lanes).constant(1)]
        self._is_fallback = bool(fast and fast.factor == 1)
        may_unroll = not fast and not is_cold_or_remainder(self._program, self._schedule, position)
        with writer.loop(start, longest, ONE, carried, may_unroll) as emitted:
            emitted.next, condition = yield from self._iteration(
                position, emitted.index, counts, emitted.carried
            )
            if condition:
                emitted.step = writer.select(writer.any(condition), ONE, longest)
        self._unread, self._is_fallback = {}, False
        for result in self._results[position]:
            self._values[result] = emitted.carried[self._program.nodes[result].number]
            self._emitted.append(result)

    def _fast_loop(
        self, position: int, counts: Value, longest: Value, carried: list[Value]
    ) -> Generator[int, None, tuple[Value, list[Value]]]:
        """Emit a loop's fast version. Return the first iteration that it leaves, and the carried values."""
        writer, nodes = self._writer, self._program.nodes
        checks, factor, adjacent = self._fast_versions[position]
        regions = self._schedule.within(self._schedule.inner[position][0])
        inside = [at for region in regions for at in region.nodes]
        uses_left = {arg: self._uses_left[arg] for at in inside for arg in nodes[at].args}
        emitted_before = len(self._emitted)

        def forget_copy() -> None:
            for at, count in uses_left.items():
                self._uses_left[at] = count
            del self._emitted[emitted_before:]
            for at in inside:
                self._values.pop(at, None)
            for region in regions:
                self._waiting.pop(region, None)

        passes = checks.test(writer, self._values, self._tables, longest)
        groups = writer.select(passes, writer.binary("udiv", longest, factor), ZERO)
        stop = writer.cast("trunc", groups, I32)  # a GPU counts faster in 32 bits
        self._assumed, self._adjacent = checks.covered, adjacent
        with writer.loop(I32.constant(0), stop, I32.constant(1), carried, may_unroll=False) as emitted:
            first = writer.binary("mul", writer.cast("zext", emitted.index, I64), factor)
            emitted.next = emitted.carried
            for step in range(factor):
                index = writer.binary("add", first, step)
                emitted.next, _ = yield from self._iteration(position, index, counts, emitted.next)
                forget_copy()
        self._assumed, self._adjacent, self._unread = set(), {}, {}
        return writer.binary("mul", groups, factor), emitted.carried

    def _iteration(
        self, position: int, index: Value, counts: Value, carried: list[Value]
    ) -> Generator[int, None, tuple[list[Value], Value | None]]:
        """Emit a copy of a loop's body. Return the next carried values, and the continue condition if any."""
        writer, active, loop = self._writer, self._active, Loop.of(self._program.nodes[position].args)
        self._values[loop.counter], self._carried[loop.counter] = index, carried
        running = carried[-1] if len(carried) > len(loop.slots) else None
        if counts.type.lanes:
            within = writer.less(writer.splat(index, counts.type.lanes), counts)
            running = writer.binary("and", running, within) if running else within
        self._active = running or active
        yield from self._in_parts(self._before(position, self._schedule.inner[position][0]))
        following = [
            writer.select(running, self._values[arg], old) if running else self._values[arg]
            for arg, old in zip(loop.next, carried, strict=False)
        ]
        condition = None if loop.condition is None else self._values[loop.condition]
        if condition and running:
            following.append(condition := writer.binary("and", running, condition))
        self._active = active
        return following, condition

    def _restrict(self, condition: Value) -> Value:
        """Narrow the active lanes to those where the condition holds, and return the narrowed condition."""
        if condition.type.lanes:
            condition = self._writer.binary("and", self._active, condition) if self._active else condition
            self._active = condition
        return condition

    def _look_up(self, position: int, node: Node) -> Value:
        table, indices = self._tables[node.args[0]], [self._values[arg] for arg in node.args[1:]]
        lanes, precision = self._lanes_of(position), self._precision(node.kind)
        if lanes and position in self._adjacent and table.axes[-1][1] == I64.constant(table.dtype.itemsize):
            writer, nodes, group = self._writer, self._program.nodes, self._adjacent[position]
            indices[-1] = writer.binary("sub", indices[-1], group.index(position))
            for at, loaded in zip(group, load_adjacent(writer, table, indices, lanes), strict=True):
                self._values[at] = convert(writer, loaded, table.dtype, self._precision(nodes[at].kind))
            return self._values[position]
        is_in_bounds = position in self._assumed
        value = look_up(self._writer, table, indices, lanes, precision, is_in_bounds, active=self._active)
        return self._writer.with_lanes(value, self._hooks.lanes)

    def _look_up_batch(self, first: int) -> None:
        members = self._batches.members[first]
        values = self._batches.emit(first, self._active, self._hooks.has_32_bit_registers)
        for position, value in zip(members, values, strict=True):
            self._values[position] = self._writer.with_lanes(value, self._hooks.lanes)
        self._emitted += members[1:]
