"""Emits the copies between a thread's registers, its slots in memory, and the input arrays.

They are inline assembly, and volatile in shared memory, so that no compiler forwards a store to its load.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from alkajit.codegen.body import Body, Read, Store
from alkajit.codegen.gpu.approximations import REGISTERS
from alkajit.codegen.gpu.collectives import WARP
from alkajit.codegen.gpu.hooks import HOOKS
from alkajit.codegen.gpu.kernels import special_register
from alkajit.codegen.llvm.values import I32, VOID, Type, Value, comma_list
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.target_hooks import emit_operation
from alkajit.ir import Op, Program
from .allocation import Allocation, Move
from .plan import SpillPlan

_LOCAL = Type("ptr addrspace(5)")


class _Slots:
    """A thread's slots. In shared memory, a warp's lanes are adjacent in each, so no banks conflict."""

    def __init__(self, writer: FunctionWriter, real: Type, allocation: Allocation) -> None:
        self._writer, self._real, self._register = writer, real, REGISTERS[real.element]
        size, nbytes = real.element_bytes, allocation.shared_slots * real.element_bytes
        thread = special_register(writer, "tid")
        lane = writer.binary("and", thread, WARP - 1)
        of_warp = writer.advance(
            writer.dynamic_shared_memory(nbytes), writer.binary("sub", thread, lane), nbytes
        )
        self._shared = writer.cast("ptrtoint", writer.advance(of_warp, lane, size), I32)
        if allocation.local_slots:
            memory = writer.stack_memory(allocation.local_slots * size, f"slots{len(writer.parameters)}")
            first = writer.cast("ptrtoint", writer.cast("addrspacecast", memory, _LOCAL), I32)
            # This adds 0. From a known address, ptxas would take the slots back into registers.
            self._local = writer.binary("add", first, self._assembly(I32, "mov.u32 $0, %ctaid.y;", "=r"))

    def load(self, move: Move) -> Value:
        space, first, offset = self._locate(move)
        text = f"ld.{space}.{self._real.mangled} $0, [$1+{offset}];"
        return self._assembly(self._real, text, f"={self._register},r", first)

    def store(self, move: Move, value: Value) -> None:
        space, first, offset = self._locate(move)
        text = f"st.{space}.{self._real.mangled} [$0+{offset}], $1;"
        self._assembly(VOID, text, f"r,{self._register}", first, value)

    def fetch(self, sources: Mapping[Move, Value]) -> None:
        """Start a group of asynchronous copies, to each slot from an address in global memory."""
        for move, address in sources.items():
            _, first, offset = self._locate(move)
            text = f"cp.async.ca.shared.global [$0+{offset}], [$1], {self._real.element_bytes};"
            self._assembly(VOID, text, "r,l", first, address)
        self._assembly(VOID, "cp.async.commit_group;", "")

    def wait(self, unfinished: int) -> None:
        """Wait for all groups of copies but the last `unfinished`."""
        self._assembly(VOID, f"cp.async.wait_group {unfinished};", "")

    def _locate(self, move: Move) -> tuple[str, Value, int]:
        """Return a slot's state space, the address of the first slot there, and its offset from that."""
        offset = move.slot * self._real.element_bytes
        return (
            ("local", self._local, offset)
            if move.is_local
            else ("volatile.shared", self._shared, WARP * offset)
        )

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
        self._slots = _Slots(writer, self._real, plan.allocation)

    def emit(self, body: Body, read: Read, address_of: Callable[[int], Value], store: Store) -> None:
        """Emit one point, with the copies among its nodes. `address_of` locates an input, by its number."""
        nodes, slots, allocation = self._nodes, self._slots, self._plan.allocation
        loaded_inputs: dict[int, Value] = {}  # by number
        in_flight: deque[set[int]] = deque()  # the groups not yet waited for, oldest first

        def copy(position: int, values: dict[int, Value]) -> None:
            for move in allocation.loads.get(position, ()):
                at = move.value
                if in_flight and at in in_flight[0]:
                    in_flight.popleft()
                    slots.wait(len(in_flight))
                values[at] = slots.load(move)
                self._update_modified(at, values)
                if nodes[at].op is Op.INPUT:
                    loaded_inputs[nodes[at].number] = values[at]
            for move in allocation.stores.get(position, ()):
                # A preloaded input may be evicted before its node is emitted.
                value = values.get(move.value) or read(nodes[move.value].number)
                assert isinstance(value, Value)
                slots.store(move, self._writer.with_element(value, self._real))
            for group in allocation.fetches.get(position, ()):
                slots.fetch({move: address_of(nodes[move.value].number) for move in group})
                in_flight.append({move.value for move in group})

        body.emit_level(lambda number: loaded_inputs.get(number) or read(number), store, before=copy)

    def _update_modified(self, position: int, values: dict[int, Value]) -> None:
        """Derive a loaded value's negations and absolute values anew, so that the stored one can die."""
        for user in filter(values.__contains__, self._plan.modified.get(position, ())):
            op, (arg,), *_ = self._nodes[user]
            values[user] = emit_operation(self._writer, op, [values[arg]], self._real, HOOKS)
