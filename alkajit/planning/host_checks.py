"""Checks on the host the indices and loop lengths that follow from a call's scalars.

Only the first and the last iteration of each loop are tried. So an error that this finds is real, and the
kernel gives NaN for one that it misses.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from alkajit.errors import TableIndexError
from alkajit.ir import Node, Op, Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.constants import counting_limit
from alkajit.ir.loops import loops_of
from alkajit.ir.routine import HostCheck, Routine
from alkajit.support.limits import TERMS
from .operands import View, outside_table

_Loops = tuple[tuple[int, int], ...]  # as in a `HostCheck`

_COUNTING_LIMIT = counting_limit(np.dtype(np.float64))  # work on scalars is float64 in any kernel
_MAX_ITERATIONS_TRIED = 64
_UNKNOWN_LENGTH = 64  # only decides how finely work is partitioned among threads
_ON_FLOATS: dict[Op, Callable[..., Any]] = {
    Op.NEG: operator.neg,
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.MOD: operator.mod,
    Op.POW: math.pow,
    Op.SQRT: math.sqrt,
    Op.ABS: abs,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TO_REAL: float,
    Op.EQ: operator.eq,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.NOT: operator.not_,
    Op.AND: min,
    Op.OR: max,
    Op.SELECT: lambda condition, if_true, if_false: if_true if condition else if_false,
}


def run_host_checks(
    routine: Routine, names: Sequence[str], views: Sequence[View | None], scalars: Mapping[int, float]
) -> dict[int, float]:
    """Raise for an index or loop length that is certainly invalid. Estimate each loop's trip count."""
    iterations = _Iterations(routine.host_program, scalars)
    repeats: dict[int, float] = {}  # by counter number, and multiplied by the enclosing loops' counts
    shortest: dict[int, float] = {}  # of the loops that are sure to run
    for check in routine.host_checks:
        values = iterations.values(check.value, check.loops)
        for value in () if check.guarded else values:
            _check(routine, check, value, names, views)
        if check.counter is not None:
            outer = repeats[_node(routine, check.loops[-1][0]).number] if check.loops else 1
            longest = max((abs(value) for value in values if math.isfinite(value)), default=_UNKNOWN_LENGTH)
            repeats[check.counter] = outer * longest
            shortest[check.counter] = 0 if check.guarded else min(map(abs, values), default=0)
    if max(repeats.values(), default=0) > TERMS.most:
        _check_nests(routine.program, shortest)
    return repeats


def _check_nests(program: Program, lengths: Mapping[int, float]) -> None:
    """Raise if a loop nest's total iterations exceed the limit."""
    around = dependences(program, lambda _: 0, 0)  # a loop repeats only inside those it depends on
    for position, loop in loops_of(program).items():
        outer = [length for counter, length in lengths.items() if around[position] >> counter & 1]
        own = lengths.get(program.nodes[loop.counter].number, 0)
        TERMS.check(own * math.prod(outer), "a nest of Sums or Products")


def _node(routine: Routine, output: int) -> Node:
    return routine.host_program.nodes[routine.host_program.outputs[output]]


def _check(
    routine: Routine, check: HostCheck, value: float, names: Sequence[str], views: Sequence[View | None]
) -> None:
    is_bound = not check.table and check.counter is None
    subject = f"{'a bound' if is_bound else 'the length'} of a Sum or Product"
    if check.table:
        subject = f"an index of {names[check.table[0]]}"
    if not is_bound and not value.is_integer():
        raise TableIndexError(f"{subject} is {value}", "Pass values that make it a whole number.")
    if check.table:
        argument, axis = check.table
        view = views[argument]
        assert view
        extent, _ = view.indexed_axes[axis]
        if not 0 <= value < extent:
            raise outside_table(names[argument], axis, extent, int(value))
    is_converted = is_bound or (not check.loops and _node(routine, check.value).op is not Op.CONST)
    if is_converted and abs(value) >= _COUNTING_LIMIT:
        raise TableIndexError(
            f"{subject} is {value:.0f}, which is more than float64 can count", "Work on the data in parts."
        )
    if check.counter is not None:
        TERMS.check(abs(value), "a Sum or Product")


class _Iterations:
    """An interpreter for the first and last iterations of loops. A value that it cannot tell is None."""

    def __init__(self, program: Program, scalars: Mapping[int, float]) -> None:
        self._program = program
        self._scalars = scalars
        self._outside: list[Any] = []  # by position, outside all loops
        for node in program.nodes:
            self._outside.append(self._apply(node, [self._outside[arg] for arg in node.args]))
        # For each iteration, its counters and what else is known in it.
        self._tried: dict[_Loops, list[tuple[dict[int, Any], dict[int, Any]]]] = {(): [({}, {})]}

    def values(self, output: int, loops: _Loops) -> list[float]:
        if loops not in self._tried:
            for depth in range(len(loops)):
                self._enter(loops[: depth + 1])
        found = [self._value(output, known) for _, known in self._tried[loops]]
        return [value for value in found if value is not None]

    def _enter(self, loops: _Loops) -> None:
        if loops not in self._tried:
            counter, length = self._program.outputs[loops[-1][0]], loops[-1][1]
            inner = [
                counters | {counter: float(step)}
                for counters, known in self._tried[loops[:-1]]
                if (count := self._value(length, known)) and float(count).is_integer()
                for step in dict.fromkeys([0, abs(count) - 1])
            ]
            self._tried[loops] = [(counters, dict(counters)) for counters in inner[-_MAX_ITERATIONS_TRIED:]]

    def _value(self, output: int, known: dict[int, Any]) -> Any:
        """Evaluate only what this output needs, so that many loops do not each pay for all."""
        pending = [root := self._program.outputs[output]]
        while pending:
            if (position := pending.pop()) in known:
                continue
            node = self._program.nodes[position]
            if self._outside[position] is not None or not node.args:
                known[position] = self._outside[position]
            elif missing := [arg for arg in node.args if arg not in known]:
                pending += [position, *missing]
            else:
                known[position] = self._apply(node, [known[arg] for arg in node.args])
        return known[root]

    def _apply(self, node: Node, operands: Sequence[Any]) -> Any:
        if node.op is Op.INPUT:
            return self._scalars.get(node.number)
        if node.op is Op.COUNTING_LIMIT:
            return _COUNTING_LIMIT
        if node.op in _ON_FLOATS and None not in operands:
            with contextlib.suppress(ArithmeticError, ValueError):
                return float(_ON_FLOATS[node.op](*operands))
        return None if node.constant is None else float(node.constant)
