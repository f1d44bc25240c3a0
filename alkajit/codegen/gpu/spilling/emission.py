"""Emits the copies between a thread's registers, its slots in shared memory, and the input arrays.

They are volatile assembly, which LLVM and ptxas keep in order, and do not forward a stored value through.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from alkajit.codegen.body import Body, Read, Store, emit_operation
from alkajit.codegen.gpu.approximations import REGISTERS
from alkajit.codegen.gpu.collectives import WARP
from alkajit.codegen.gpu.hooks import HOOKS
from alkajit.codegen.gpu.kernels import special_register
from alkajit.codegen.llvm.writer import I32, VOID, FunctionWriter, Type, Value, comma_list
from alkajit.ir import Op, Program
from .costs import SpillPlan


class _Slots:
    """A thread's slots. A warp's lanes are adjacent in each, so that accesses have no bank conflicts."""

    def __init__(self, writer: FunctionWriter, real: Type, count: int) -> None:
        self._writer, self._real, size = writer, real, real.element_bytes
        thread, memory = special_register(writer, "tid"), writer.dynamic_shared_memory(count * size)
        lane = writer.binary("and", thread, WARP - 1)
        of_warp = writer.advance(memory, writer.binary("sub", thread, lane), count * size)
        self._first = writer.cast("ptrtoint", writer.advance(of_warp, lane, size), I32)

    def load(self, slot: int) -> Value:
        text = f"ld.volatile.shared.{self._real.mangled} $0, [$1+{self._offset(slot)}];"
        return self._assembly(self._real, text, f"={REGISTERS[self._real.element]},r", self._first)

    def store(self, slot: int, value: Value) -> None:
        text = f"st.volatile.shared.{self._real.mangled} [$0+{self._offset(slot)}], $1;"
        self._assembly(VOID, text, f"r,{REGISTERS[self._real.element]}", self._first, value)

    def fetch(self, sources: dict[int, Value]) -> None:
        """Start a group of asynchronous copies, to each slot from an address in global memory."""
        for slot, address in sources.items():
            text = f"cp.async.ca.shared.global [$0+{self._offset(slot)}], [$1], {self._real.element_bytes};"
            self._assembly(VOID, text, "r,l", self._first, address)
        self._assembly(VOID, "cp.async.commit_group;", "")

    def wait(self, unfinished: int) -> None:
        """Wait for all groups of copies but the last `unfinished`."""
        self._assembly(VOID, f"cp.async.wait_group {unfinished};", "")

    def _offset(self, slot: int) -> int:
        return slot * WARP * self._real.element_bytes

    def _assembly(self, result: Type, text: str, constraints: str, *operands: Value) -> Value:
        call = f'call {result} asm sideeffect "{text}", "{constraints}"({comma_list(operands)})'
        return self._writer.emit(result, call)


class Spiller:
    """Carries out a plan. Construct it at the start of the kernel."""

    def __init__(
        self, writer: FunctionWriter, program: Program, dtype: np.dtype[Any], plan: SpillPlan
    ) -> None:
        self._writer, self._real = writer, Type.of(dtype)
        self._nodes, self._plan = program.nodes, plan
        self._slots = _Slots(writer, self._real, plan.allocation.slots)

    def emit(self, body: Body, read: Read, address_of: Callable[[int], Value], store: Store) -> None:
        """Emit one point, with the copies among its nodes. `address_of` locates an input, by its number."""
        nodes, slots, allocation = self._nodes, self._slots, self._plan.allocation
        loaded_inputs: dict[int, Value] = {}  # by number
        in_flight: deque[set[int]] = deque()  # the groups not yet waited for, oldest first

        def copy(position: int, values: dict[int, Value]) -> None:
            for at, slot in allocation.loads.get(position, ()):
                if in_flight and at in in_flight[0]:
                    in_flight.popleft()
                    slots.wait(len(in_flight))
                values[at] = slots.load(slot)
                self._update_modified(at, values)
                if nodes[at].op is Op.INPUT:
                    loaded_inputs[nodes[at].number] = values[at]
            for at, slot in allocation.stores.get(position, ()):
                value = values.get(at) or read(nodes[at].number)  # a preloaded input may precede its node
                assert isinstance(value, Value)
                slots.store(slot, self._writer.with_element(value, self._real))
            for group in allocation.fetches.get(position, ()):
                slots.fetch({slot: address_of(nodes[at].number) for at, slot in group})
                in_flight.append({at for at, _ in group})

        body.emit_level(lambda number: loaded_inputs.get(number) or read(number), store, before=copy)

    def _update_modified(self, position: int, values: dict[int, Value]) -> None:
        """Derive a loaded value's negations and absolute values anew, so that the stored one can die."""
        for user in filter(values.__contains__, self._plan.modified.get(position, ())):
            op, (arg,), *_ = self._nodes[user]
            values[user] = emit_operation(self._writer, op, [values[arg]], self._real, HOOKS)
