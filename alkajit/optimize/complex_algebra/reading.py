"""Converts the frontend's complex steps to a program with one node for each complex operation."""

import dataclasses
import functools
import operator
from collections.abc import Collection, Container, Mapping, Sequence

from alkajit.frontend.functions.arithmetic import as_fraction
from alkajit.frontend.functions.complex_numbers import Complex, Number
from alkajit.frontend.lowering.complex_steps import Key, Lowered, Step, key_of, without_sign
from alkajit.ir import Builder, Constant, Node, Op, Program, Term
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.differences import difference_operands
from alkajit.ir.analysis.reach import needed_by, reached
from alkajit.ir.analysis.sensitivity import must_keep_rounding
from alkajit.ir.analysis.underflow import may_be_subnormal

_UNUSED = Node(Op.CONST, (), Constant.of(0))


class ComplexProgram:
    """A `program` whose inputs stand for the `leaves`: the values that are no result of a step.

    Its outputs are the `roots`: the results whose parts are read by other nodes than those of steps.
    """

    def __init__(self, lowered: Lowered, uniform: Collection[int], is_range_tight: bool) -> None:
        self._is_range_tight = is_range_tight
        self._builder = Builder()
        self._values: dict[Key, Term] = {}
        self.leaves: list[Number] = []

        real = lowered.program
        owners, sides = _owners(lowered), _sides_of_differences(lowered)
        rounded = needed_by(real, [*_must_keep_rounding(real, owners), *sides])
        tiny = may_be_subnormal(real)
        kept = {
            id(step)
            for at, step in owners.items()
            if at in rounded
            or (step.has_minus and not sides.isdisjoint(_parts(*step.operands)))
            or (tiny and any(tiny.issuperset(_parts(divisor)) for divisor in _divisors(step)))
        }
        # In this order, each step follows those of its operands.
        self.owners = {at: owners[at] for at in sorted(owners) if id(owners[at]) not in kept}
        steps = {key_of(step.result)[0]: step for step in self.owners.values()}
        self.needed, roots = _needed(lowered, self.owners, steps)
        self.roots = [step for step in steps.values() if id(step) in roots]
        for key, step in steps.items():
            value = self._read(step)
            self._values[key] = -value if key_of(step.result)[1] else value
        outputs = tuple([self._value(step.result).position for step in self.roots])
        self.program = _padded(Program(tuple(self._builder.nodes), outputs, len(self.leaves), frozenset()))
        varies = dependences(real, lambda number: number not in uniform, 1)
        self.uniform = {
            number for number, leaf in enumerate(self.leaves) if not any(varies[at] for at in _parts(leaf))
        }

    def _read(self, step: Step) -> Term:
        if step.op is Op.MUL:
            return self._product(step.operands)
        first, *others = map(self._value, step.operands)
        if step.op is Op.DIV:
            return 1 / first
        if step.op is Op.POW:
            return first * first if step.degree == 2 else first.apply(Op.POW, step.degree)
        for term in others:  # the differences that must cancel exactly are not among the steps
            first = Term(self._builder, self._builder.fusible((first + term).position))
        return first

    def _product(self, factors: Sequence[Number]) -> Term:
        """Multiply the factors. If the range is tight, they are grouped as the frontend does it."""
        groups: Sequence[Sequence[Number]] = [factors]
        if self._is_range_tight:
            reals = [factor for factor in factors if isinstance(factor, Term)]
            others = [factor for factor in factors if isinstance(factor, Complex)]
            numerator = {factor.position for factor in as_fraction(reals)[0]}
            groups = [
                [factor for factor in others if not factor.inverse_of],
                [factor for factor in reals if factor.position in numerator],
                [factor for factor in reals if factor.position not in numerator],
                *([factor] for factor in others if factor.inverse_of),
            ]
        products = [functools.reduce(operator.mul, map(self._value, group)) for group in groups if group]
        return functools.reduce(operator.mul, products)

    def _value(self, value: Number) -> Term:
        builder = self._builder
        if isinstance(value, Term) and value.constant is not None:
            return Term(builder, builder.constant(value.constant))
        key, is_negative = key_of(value)
        if key not in self._values:
            leaf = Term(builder, builder.input(len(self.leaves)))
            self._values[key] = -leaf if is_negative else leaf
            self.leaves.append(value)
        return -self._values[key] if is_negative else self._values[key]


def _parts(*values: Number) -> list[int]:
    """The positions of the values' parts, without their signs."""
    parts = (
        part for value in values for part in ((value,) if isinstance(value, Term) else (value.re, value.im))
    )
    return [without_sign(part)[0] for part in parts]


def _divisors(step: Step) -> list[Number]:
    """The values by which a product divides."""
    factors = step.operands if step.op is Op.MUL else ()
    reals = as_fraction([factor for factor in factors if isinstance(factor, Term)])[1]
    return [*reals, *(z.inverse_of for z in factors if isinstance(z, Complex) and z.inverse_of)]


def _owners(lowered: Lowered) -> dict[int, Step]:
    """Map the position of each part that a step computes, without its sign, to the first such step."""
    nodes, owners = lowered.program.nodes, dict[int, Step]()
    for step in lowered.steps:
        if lowered.custom_derivatives.keys().isdisjoint(parts := _parts(step.result)):
            read = [at for at in _parts(*step.operands) if nodes[at].op is not Op.CONST]
            last = max(read, default=len(nodes))
            owners |= {at: step for at in parts if at > last and nodes[at].args and at not in owners}
    return owners


def _padded(program: Program) -> Program:
    """Replace the nodes that no output needs by a constant, so that the others keep their positions."""
    needed = needed_by(program, program.outputs)
    nodes = [node if at in needed else _UNUSED for at, node in enumerate(program.nodes)]
    return dataclasses.replace(program, nodes=tuple(nodes))


def _must_keep_rounding(program: Program, owners: Mapping[int, Step]) -> Collection[int]:
    """Find the nodes that feed a singularity, other than the divisions inside a complex quotient."""
    nodes = list(program.nodes)
    for position, step in owners.items():
        # Any function will do that has no singularity, and a finite limit at infinity.
        nodes[position] = Node(Op.HYPOT, tuple(_parts(*step.operands)))
    return must_keep_rounding(_padded(dataclasses.replace(program, nodes=tuple(nodes))))


def _sides_of_differences(lowered: Lowered) -> set[int]:
    """Find the sides of the differences f(a) - f(x), which must be computed in the same steps."""
    nodes, added, subtracted = lowered.program.nodes, set[int](), set[int]()
    for step in lowered.steps:
        if step.op is Op.ADD:
            (subtracted if step.has_minus else added).update(_parts(*step.operands))
    pairs = (
        [nodes[side].args[0] if nodes[side].op is Op.NEG else side for side in pair]
        for pair in difference_operands(_padded(lowered.program))
    )
    added -= subtracted  # f(a) + f(x) may have parts of opposite signs
    return {side for pair in pairs if not added.issuperset(pair) for side in pair}


def _needed(
    lowered: Lowered, owners: Mapping[int, Step], steps: Mapping[Key, Step]
) -> tuple[Container[int], Container[int]]:
    """Find the positions that are needed if the steps are built anew, and the id() of each root."""
    nodes, custom, roots, seen = lowered.program.nodes, lowered.custom_derivatives, set(), set()

    def operands(position: int) -> Sequence[int]:
        if (root := owners.get(position)) is None:
            return (
                (*nodes[position].args, *custom[position][0]) if position in custom else nodes[position].args
            )
        roots.add(id(root))
        pending, leaves = [root], list[int]()
        for step in pending:
            for value in step.operands if id(step) not in seen else ():
                if inner := steps.get(key_of(value)[0]):
                    pending.append(inner)
                else:
                    leaves += _parts(value)
            seen.add(id(step))
        return leaves

    return reached(lowered.program.outputs, operands), roots
