"""Stands in for reassociation in a program of many formulas, most of which then stay as they are written.

Reassociating them would take longer than running them, and would tie each one's rounding to the others.
"""

import functools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from alkajit.ir import Builder, Op, Program, Term
from alkajit.ir.analysis.differences import difference_operands
from alkajit.ir.analysis.formulas import subprogram
from alkajit.ir.analysis.sensitivity import must_keep_rounding
from alkajit.ir.constants import FLOAT64_BITS, MAX_DEGREE
from .algebra.reciprocals import true_divisions
from .algebra.sum_of_products import ONE
from .powers import integer_power
from .rewriting import rewrite

_PRODUCTS = (Op.MUL, Op.DIV, Op.POW)


def rewrite_formulas(
    program: Program, regroup: Callable[[Program], Program], has_derivatives: bool
) -> Program:
    """Multiply out powers and fuse multiply-adds. Only the outputs that need it get `regroup`.

    The chain rule repeats each divisor, so derivatives also share reciprocals.
    """
    nodes, kept, chosen = program.nodes, must_keep_rounding(program), _needing_regrouping(program)
    powers = {at: halves for at in program.positions(Op.POW) if (halves := _halves(program, at))}
    sums = {at: found for at in program.positions(Op.ADD) if (found := _lone_product(program, at, kept))}
    quotients = _with_common_divisors(program) if has_derivatives else set()

    @functools.cache
    def regrouped(builder: Builder) -> dict[int, int]:
        part, moved = regroup(subprogram(program, list(chosen))), list[int]()
        for node in part.nodes:
            moved.append(builder.copy(node, [moved[arg] for arg in node.args]))
        return {position: moved[output] for position, output in zip(chosen, part.outputs, strict=True)}

    def rule(position: int, new: Sequence[Term]) -> Term:
        builder = new[nodes[position].args[0]].builder
        if position in chosen:
            return Term(builder, regrouped(builder)[position])
        if position in powers:
            base, (degree, has_root) = new[nodes[position].args[0]], divmod(powers[position], 2)
            power = Term(builder, integer_power(builder, base.position, degree))
            return power * base.apply(Op.SQRT) if has_root else power
        if position in quotients:
            dividend, divisor = (new[arg] for arg in nodes[position].args)
            return dividend * (1 / divisor)
        product, is_negated, other = sums[position]
        left, right = (new[arg] for arg in nodes[product].args)
        return (-left if is_negated else left).apply(Op.MULADD, right, new[other])

    return rewrite(program, chosen.keys() | (powers.keys() | sums.keys() | quotients) - kept, rule)


def _with_common_divisors(program: Program) -> set[int]:
    """Find the divisions that may become a product with a reciprocal, which another one needs too."""
    nodes, divisions = program.nodes, set(program.positions(Op.DIV)) - true_divisions(program)
    counts = Counter([nodes[at].args[1] for at in divisions])
    return {
        at for at in divisions if counts[nodes[at].args[1]] > 1 and nodes[nodes[at].args[0]].constant != ONE
    }


class _Product(NamedTuple):
    """A product's constant factor, and its degree in the factors that multiply and in those that divide."""

    scale: float = 1.0
    numerator: float = 1
    denominator: float = 0


def _needing_regrouping(program: Program) -> dict[int, None]:
    """Find the outputs with a loop, a complex product, terms that must cancel exactly, or slow functions."""
    nodes, differences, products = program.nodes, set(difference_operands(program)), _products(program)
    found = {*program.positions(Op.COUNTER), *_slow_as_written(program)}
    for position in program.positions(Op.ADD):
        first, second = args = nodes[position].args
        one, other = products.get(first), products.get(second)
        are_opposite = one and other and one == (-other.scale, *other[1:])
        if (
            are_opposite
            or nodes[position].is_fusible
            or args in differences
            or _is_distributed(program, *args)
        ):
            found.add(position)
    for position in range(min(found, default=len(nodes)), len(nodes)):
        # No rounding changes whether a value is NaN, which is all that its derivatives ask.
        if not found.isdisjoint(nodes[position].args) and nodes[position].op is not Op.IS_NUMBER:
            found.add(position)
    return dict.fromkeys(sorted(found.intersection(program.outputs)))


def _slow_as_written(program: Program) -> Iterator[int]:
    """Find the real powers, divisions by a root and products of exponentials. Rewriting halves their time."""
    nodes, with_exponential = program.nodes, set(program.positions(Op.EXP))
    for position in program.positions(*_PRODUCTS):
        op, (first, second), _, _ = nodes[position]
        if op is Op.POW:
            if nodes[second].op is Op.CONST and not _halves(program, position):
                yield position
        elif op is Op.DIV and nodes[second].op is Op.SQRT:
            yield position
        elif first in with_exponential or second in with_exponential:
            with_exponential.add(position)
            if first != second and first in with_exponential and second in with_exponential:
                yield position


def _products(program: Program) -> dict[int, _Product]:
    nodes, found, factor = program.nodes, dict[int, _Product](), _Product()

    def product_at(position: int) -> _Product:
        constant = nodes[position].constant
        return found.get(position, factor) if constant is None else _Product(float(constant), 0, 0)

    for position in program.positions(Op.NEG, *_PRODUCTS):
        op, args, _, _ = nodes[position]
        (scale, up, down), last = product_at(args[0]), product_at(args[-1])
        if op is Op.NEG:
            found[position] = _Product(-scale, up, down)
        elif op is Op.MUL:
            found[position] = _Product(scale * last.scale, up + last.numerator, down + last.denominator)
        elif op is Op.DIV and last.scale:
            found[position] = _Product(scale / last.scale, up + last.denominator, down + last.numerator)
        elif op is Op.POW and (halves := _halves(program, position)):
            found[position] = _Product(1.0, halves / 2 * up, halves / 2 * down)
    return found


def _is_distributed(program: Program, first: int, second: int) -> bool:
    """Whether two terms are a constant and a multiple by a rounded constant, as in (t - 1700000000)/3600."""
    nodes = program.nodes
    constant, other = (first, second) if nodes[first].op is Op.CONST else (second, first)
    if nodes[constant].op is not Op.CONST or (product := nodes[_unsigned(program, other)]).op is not Op.MUL:
        return False
    return any((scale := nodes[arg].constant) and scale.bits > FLOAT64_BITS for arg in product.args)


def _halves(program: Program, power: int) -> int:
    """Twice a power's exponent, if multiplications and a root can compute it, or else 0."""
    exponent = program.nodes[program.nodes[power].args[1]].constant
    halves = 2 * float(exponent) if exponent else 0.0
    return int(halves) if halves.is_integer() and 2 < halves <= 2 * MAX_DEGREE else 0


def _lone_product(program: Program, total: int, kept: Container[int]) -> tuple[int, bool, int] | None:
    """Find the product that a sum may fuse, whether it is negated, and the other term, if that is plain."""
    nodes, (first, second) = program.nodes, program.nodes[total].args
    for term, other in (first, second), (second, first):
        product = _unsigned(program, term)
        if nodes[product].op is Op.MUL and product not in kept:
            is_lone = nodes[_unsigned(program, other)].op not in _PRODUCTS
            return (product, product != term, other) if is_lone else None
    return None


def _unsigned(program: Program, position: int) -> int:
    node = program.nodes[position]
    return node.args[0] if node.op is Op.NEG else position
