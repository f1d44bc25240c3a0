"""Keeps a factored polynomial exact at points such as 3 and 0.5, where its rounded roots would spoil it.

A guess at the exact value replaces the factored value only if it lies within that value's rounding error. So
a wrong guess does no harm, and the precision and the inputs' types need not be known here. Guesses are
computed only where the value may be exact.
"""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from alkajit.frontend.functions.arithmetic import total
from alkajit.frontend.functions.complex_numbers import Number
from alkajit.frontend.functions.values import as_real
from alkajit.frontend.lowering.context import Place, Steps, each
from alkajit.ir import Op, Term
from alkajit.ir.constants import FLOAT64_BITS, MAX_INTEGER
from alkajit.special.integers import is_integer
from .monomials import Monomial, Monomials
from .roots import Coefficients

# A root's two parts hold 24 bits more than the precision. Next to the root, that error is the larger one.
NUDGE = 1 + 2.0**-20
_MAX_FRACTION_BITS = 24
_MAX_POWER = 64  # of a polynomial that is tested for integer values
_MAX_TERMS_ROUNDED = 32  # of several variables, since the optimiser leaves alone what is rounded
_ROUNDINGS_PER_ROOT, _OTHER_ROUNDINGS = 2, 6  # a worst case, which is hardly ever reached


class Factored(NamedTuple):
    """The IR value of a factored polynomial times its cofactor, and the data for its rounding error bound."""

    value: Number
    nearby: Number  # the value at u * NUDGE
    coefficients: Coefficients
    variables: Sequence[Number]

    @property
    def degree(self) -> int:
        return len(self.coefficients) - 1

    @property
    def may_be_exact(self) -> Term:
        """Emit a test that the variables have so few fraction bits that the leading term fits a float64."""
        leading = self.coefficients[-1]
        twos = (leading & -leading).bit_length() - 1
        scale = 2 ** min((FLOAT64_BITS + twos) // self.degree, _MAX_FRACTION_BITS)
        return functools.reduce(operator.and_, (is_integer(as_real(x) * scale) for x in self.variables))


def with_exact_values(
    parts: Sequence[Term],
    polynomials: Sequence[Factored],
    monomials: Monomials,
    coefficients: Mapping[Monomial, Fraction],
    place: Place,
) -> Steps[Term]:
    """Sum `parts`, the factored form of `coefficients`, and snap to the exact value where it is known."""
    value = best = total(parts)
    roundings = _OTHER_ROUNDINGS + _ROUNDINGS_PER_ROOT * sum(p.degree for p in polynomials)
    bound = total(list(map(abs, parts))) * roundings
    denominator = math.lcm(*(c.denominator for c in coefficients.values()))
    # The first candidate is the sum of the terms, or the constant term if the coefficients are too long.
    if all(abs(c) * denominator <= MAX_INTEGER for c in (Fraction(1), *coefficients.values())):
        candidates = [(yield from _sum_of_terms(monomials, coefficients, denominator, place))]
        bound += total([abs(as_real(p.nearby)) for p in polynomials])
    else:
        at_zero = monomials.expression(Monomial(), coefficients.get(Monomial(), Fraction(0)))
        candidates = [as_real((yield at_zero, place))]
    if len(coefficients) <= _MAX_TERMS_ROUNDED or len(_variables(coefficients)) == 1:
        candidates.append((value + 0.5).apply(Op.FLOOR))  # the nearest integer
    inverse_roundoff = Term(value.builder, value.builder.structure(Op.COUNTING_LIMIT, ()))
    for candidate in reversed(candidates):
        error = abs(candidate - value.apply(Op.FENCE)) * inverse_roundoff
        best = (error.below(math.inf) & ~bound.below(error)).choose(candidate, best)
    return value.patched(functools.reduce(operator.and_, (p.may_be_exact for p in polynomials)), best)


def _sum_of_terms(
    monomials: Monomials, coefficients: Mapping[Monomial, Fraction], denominator: int, place: Place
) -> Steps[Term]:
    """Lower the expanded polynomial over a common denominator, a form that is exact at integer inputs."""
    terms = [monomials.expression(monomial, c * denominator) for monomial, c in coefficients.items()]
    *others, last = map(as_real, (yield from each(terms, place)))
    # The optimiser makes a sum exact, but not the product that it would turn odd powers into.
    numerator = (total(others).apply(Op.FENCE) + last.apply(Op.FENCE)).apply(Op.FENCE)
    quotient = numerator / denominator
    if denominator.bit_count() > 1:  # an integer quotient must not depend on a rounded numerator
        nearest = ((numerator + denominator // 2) / denominator).apply(Op.FLOOR)
        divides = (numerator - nearest * denominator).equals(0)
        if variable := _integer_valued_in(coefficients):
            divides |= is_integer(as_real((yield monomials.expression(variable), place)))
        quotient = divides.choose(nearest, quotient)
    return quotient.apply(Op.FENCE)


def _integer_valued_in(coefficients: Mapping[Monomial, Fraction]) -> Monomial | None:
    """Return the sum's only variable if the sum maps integers to integers, as x*(x + 1)/2 does; else None."""
    if len(variables := _variables(coefficients)) > 1:
        return None
    powers = {sum(exponent for _, exponent in monomial): c for monomial, c in coefficients.items()}
    if any(power % 1 or not 0 <= power <= _MAX_POWER for power in powers):
        return None
    # Its values at degree + 1 consecutive integers decide that.
    points = range(int(max(powers)) + 1)
    if any(sum(c * point ** int(power) for power, c in powers.items()) % 1 for point in points):
        return None
    return frozenset({(variables.pop(), 1)})


def _variables(monomials: Iterable[Monomial]) -> set[int]:
    return {variable for monomial in monomials for variable, _ in monomial}
