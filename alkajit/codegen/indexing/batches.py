"""Groups look-ups into batches, which share the work on their indices, and picks how each is emitted."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.values import Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.lookups import Table
from alkajit.codegen.schedule import Schedule
from alkajit.ir import Kind, Op, Program
from .arithmetic import Indices, Leaves, LookUp
from .exact import Exact
from .narrow import load_narrow, suits_narrowing
from .windows import MAX_LANES, Windows, rising_leaf


def has_stencil(program: Program) -> bool:
    """Whether a program's look-ups gain from being batched across several points."""
    roots = (arg for node in program.nodes if node.op is Op.LOOKUP for arg in node.args[1:])
    indices = Indices(program.nodes, (at for at in roots if program.nodes[at].kind is Kind.INDEX))
    return indices.are_shared and not indices.follow_data(range(len(program.nodes)))


class Batches:
    """Emits a program's batches of look-ups. Each lies in one region, after all its operands.

    `values` and `tables` hold what has been emitted so far, by position.
    """

    def __init__(
        self,
        writer: FunctionWriter,
        program: Program,
        schedule: Schedule,
        lanes: int,
        precision: Callable[[Kind], np.dtype[Any]],
        values: Mapping[int, Value],
        tables: Mapping[int, Table],
    ) -> None:
        self._writer = writer
        self._nodes = program.nodes
        self._schedule = schedule
        self._lanes = lanes
        self._precision = precision
        self._values = values
        self._tables = tables
        self._hoisted: dict[int, Windows] = {}
        has_indices = Op.TO_INDEX in program.by_op
        self.members = self._find() if has_indices else {}  # by the position of the first

    def hoist(self) -> None:
        """Emit, at the end of a loop level, the work for later batches that its values allow."""
        for first, members in self._writer.each_in_parts(self.members.items()):
            is_ahead = first not in self._values and first not in self._hoisted
            has_tables = all(self._nodes[at].args[0] in self._tables for at in members)
            if is_ahead and has_tables and (windows := self._windows(*self._parts(first))):
                self._hoisted[first] = windows

    def emit(self, first: int, active: Value | None, is_narrow: bool) -> list[Value]:
        """Emit a batch's values. `is_narrow` says that the target's registers have 32 bits."""
        indices, look_ups = self._parts(first)
        leaves, lanes = self._leaves(indices), self._lanes * (first in self._schedule.varying)
        if (
            is_narrow
            and suits_narrowing(indices, look_ups)
            and not indices.follow_data(self._schedule.varying)
        ):
            is_conditional = first not in self._schedule.levels[-1].nodes
            return load_narrow(self._writer, indices, leaves, look_ups, is_conditional)
        if windows := self._hoisted.get(first) or self._windows(indices, look_ups):
            return windows.load(leaves, active or Type("i1", lanes).constant(1))
        exact = Exact(indices, leaves)
        return [exact.look_up(one, lanes) for one in look_ups]

    def as_real(self, index: int, type: Type) -> Value:
        """Emit an index as a float."""
        indices = Indices(self._nodes, [index])
        return self._writer.with_lanes(
            Exact(indices, self._leaves(indices)).as_real(index, type.element), type.lanes
        )

    def _find(self) -> dict[int, list[int]]:
        nodes, schedule, batches = self._nodes, self._schedule, dict[int, list[int]]()
        for region in {region for level in schedule.levels for region in schedule.within(level)}:
            latest: dict[object, list[int]] = {}
            for position in reversed(region.nodes):
                op, args, *_ = nodes[position]
                if op is Op.LOOKUP and nodes[args[1]].kind is Kind.INDEX:
                    key = self._pattern(position) if self._lanes else None
                    if key not in latest or max(args) > latest[key][0]:
                        batches[position] = latest[key] = []
                    latest[key].append(position)
        return dict(sorted(batches.items()))

    def _pattern(self, position: int) -> object:
        """What varies among the lanes, on each axis. A true gather thus stays out of a stencil's batch."""
        varying, (table, *indices) = self._schedule.varying, self._nodes[position].args
        return table in varying, *(
            frozenset(varying.intersection(Indices(self._nodes, [at]).leaves)) for at in indices
        )

    def _parts(self, first: int) -> tuple[Indices, list[LookUp]]:
        members = (self._nodes[position] for position in self.members[first])
        look_ups = [
            LookUp(self._tables[node.args[0]], node.args[1:], self._precision(node.kind)) for node in members
        ]
        return Indices(self._nodes, [at for one in look_ups for at in one.indices]), look_ups

    def _leaves(self, indices: Indices) -> Leaves:
        return {at: Number(self._writer, self._values[at]) for at in indices.leaves if at in self._values}

    def _windows(self, indices: Indices, look_ups: list[LookUp]) -> Windows | None:
        """Find a batch's windows, if it has any and their operands are ready."""
        if (
            not 0 < self._lanes <= MAX_LANES
            or look_ups[0].table.address.type.lanes
            or indices.follow_data(self._schedule.varying)
        ):
            return None
        t, leaves = rising_leaf(indices, look_ups, self._schedule.varying), self._leaves(indices)
        if t is None or not {t, *leaves}.issuperset(indices.leaves):
            return None
        return Windows(self._writer, indices, leaves, look_ups, t)
