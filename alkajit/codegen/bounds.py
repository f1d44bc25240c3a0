"""Hoists bounds checks out of a loop: an index that is affine in the counter is checked at its extremes."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from alkajit.ir import Op, Program
from alkajit.ir.analysis.reach import reached
from .llvm.values import I64, ZERO, Value
from .llvm.writer import FunctionWriter
from .lookups import Table
from .schedule import Region, Schedule

_LIMIT = 2**31  # on trip counts, steps and offsets, so that no distance between indices wraps around
_MAX_TERMS = 16

# An integer polynomial: each term's factors, as sorted positions, and its coefficient.
_Polynomial = dict[tuple[int, ...], int]
_Terms = tuple[tuple[tuple[int, ...], int], ...]


class _Walk(NamedTuple):
    """Indices into one axis of a table, which differ from `base + step * counter` by constant offsets."""

    table: int
    axis: int
    base: _Terms
    step: _Terms


class HoistedChecks:
    """The checks in a loop's body that one test before the loop can replace. All nodes are positions.

    `covered` holds the look-ups that the test proves to be in bounds, and the conditions that it proves true.
    A look-up behind any other condition keeps its check, since that condition may be what bounds its index.
    """

    def __init__(self, program: Program, schedule: Schedule, counter: int, body: Region) -> None:
        nodes, inside = program.nodes, {at for region in schedule.within(body) for at in region.nodes}
        always, self._conditions = set(body.nodes), set[int]()
        for position in (at for at in body.nodes if nodes[at].op is Op.SELECT):
            condition, _, otherwise = nodes[position].args
            value = nodes[otherwise].constant
            if (
                condition not in inside and value and not value.is_finite
            ):  # as for an index that is no integer
                self._conditions.add(condition)
                always.update(schedule.inner[position][0].nodes)
        lookups = [at for at in sorted(always) if nodes[at].op is Op.LOOKUP]
        forms = _polynomials(
            program, [index for at in lookups for index in nodes[at].args[1:]], counter, inside
        )
        self._offsets = defaultdict[_Walk, list[int]](list)
        self.covered = set(self._conditions)
        for position in lookups:
            table, *indices = nodes[position].args
            if all(index in forms for index in indices):
                self.covered.add(position)
                for axis, form in enumerate(map(forms.__getitem__, indices)):
                    terms = sorted(form.items())
                    base = tuple(term for term in terms if term[0] and counter not in term[0])
                    step = tuple(term for term in terms if counter in term[0])
                    self._offsets[_Walk(table, axis, base, step)].append(form.get((), 0))
        self._counter, self._nodes, self._forms = counter, nodes, forms

    @property
    def most_offsets(self) -> int:
        """The most look-ups that differ only by constants, as the copies of one in an unrolled loop do."""
        return max(len(set(offsets)) for offsets in self._offsets.values())

    def adjacent(self, lookups: Iterable[int], width: int) -> Iterator[list[int]]:
        """Find groups of `width` among these covered look-ups, whose last indices are consecutive."""
        rows = defaultdict[object, dict[int, int]](dict)
        for position in lookups:
            *row, last = self._nodes[position].args
            variable = frozenset(term for term in self._forms[last].items() if term[0])
            rows[(*row, variable)][self._forms[last].get((), 0)] = position
        for by_offset in rows.values():
            for first in sorted(by_offset):
                if all(first + k in by_offset for k in range(width)):
                    yield [by_offset.pop(first + k) for k in range(width)]

    def test(
        self, writer: FunctionWriter, values: Mapping[int, Value], tables: Mapping[int, Table], count: Value
    ) -> Value:
        """Emit the test for `count` iterations. It holds if they are below 2**31, and every lane passes."""

        def binary(opcode: str, a: Value, b: Value) -> Value:
            lanes = max(a.type.lanes, b.type.lanes)
            return writer.binary(opcode, writer.with_lanes(a, lanes), writer.with_lanes(b, lanes))

        def total(terms: _Terms, start: int) -> Value:
            result = I64.constant(start)
            for factors, coefficient in terms:
                known = [values[at] for at in factors if at != self._counter]
                product = functools.reduce(functools.partial(binary, "mul"), known, I64.constant(coefficient))
                result = binary("add", result, product)
            return result

        last = writer.binary("sub", count, 1)
        tests = [writer.less(count, _LIMIT), *(values[at] for at in sorted(self._conditions))]
        for walk, offsets in self._offsets.items():
            step = total(walk.step, 0)
            tests.append(writer.less(writer.binary("add", step, _LIMIT), 2 * _LIMIT))
            descends = writer.compare("slt", step, step.type.constant(0))
            span, zero = binary("mul", step, last), writer.with_lanes(ZERO, step.type.lanes)
            first = total(walk.base, min(offsets))
            low = binary("add", first, writer.select(descends, span, zero))
            high = binary("add", first, writer.select(descends, zero, span))
            extent = writer.with_lanes(tables[walk.table].axes[walk.axis][0], low.type.lanes)
            high = writer.binary("add", high, max(offsets) - min(offsets))
            tests += writer.less(low, extent), writer.less(high, extent)  # a negative index is huge
        passes = functools.reduce(functools.partial(binary, "and"), tests)
        return writer.binary("xor", writer.any(writer.binary("xor", passes, 1)), 1)


def _polynomials(
    program: Program, roots: Iterable[int], counter: int, inside: Container[int]
) -> dict[int, _Polynomial]:
    """Expand those of the integers under `roots` that are affine in the counter, in terms of invariants."""
    nodes, forms = program.nodes, dict[int, _Polynomial]()

    def operands(at: int) -> Sequence[int]:
        return nodes[at].args if at in inside and nodes[at].op in (Op.INT_ADD, Op.INT_MUL) else ()

    for position in sorted(reached(roots, operands)):
        node, form = nodes[position], defaultdict[tuple[int, ...], int](int)
        if node.constant is not None:
            form[()] = int(node.constant)
        elif position == counter or position not in inside:
            form[position,] = 1
        elif not operands(position) or not all(arg in forms for arg in node.args):
            continue
        elif node.op is Op.INT_ADD:
            for factors, coefficient in itertools.chain(*(forms[arg].items() for arg in node.args)):
                form[factors] += coefficient
        else:
            for (left, a), (right, b) in itertools.product(*(forms[arg].items() for arg in node.args)):
                form[tuple(sorted(left + right))] += a * b
        is_small = sum(map(len, form)) <= _MAX_TERMS and all(abs(value) < _LIMIT for value in form.values())
        if is_small and all(factors.count(counter) <= 1 for factors in form):
            forms[position] = form
    return forms
