"""A formula over one denominator, multiplied out and factored, so that its terms cancel exactly.

Rules can do the same, but only in many steps, each of which multiplies the size of the e-graph.
"""

import functools
import operator
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import sympy as sp

from alkajit.frontend.functions.arithmetic import power, product, total
from alkajit.ir import Constant, Op, Term
from .names import as_fraction
from .pool import Pool

_MOST_ATOMS = 10
_MOST_TERMS = 150
_MOST_FACTORED_TERMS = 16
_MOST_FACTORED_ATOMS = 4
_LARGEST_DEGREE = 32
_ARITHMETIC = (Op.NEG, Op.ADD, Op.MUL, Op.DIV)


class _Fraction(NamedTuple):
    above: Any  # a polynomial
    below: Counter[Any]  # monic polynomials, and their degrees


class _NoFraction(Exception):
    """It would be too large, or a divisor is zero."""


@functools.cache
def _ring() -> Any:
    return sp.ring(f"a:{_MOST_ATOMS}", sp.QQ)[0]


def over_one_denominator(pool: Pool, root: int, apart: Collection[int] = ()) -> int | None:
    """None if the result would be large.

    Whatever is not arithmetic counts as a variable. So does what is `apart`, whose terms are factored apart.
    """
    ring, atoms = _ring(), list[Term]()
    fractions: dict[int, _Fraction] = {}
    try:
        for position in _arithmetic_parts(pool, root, apart):
            op, args, *_ = node = pool[position]
            if node.constant is not None and (ratio := as_fraction(node.constant)) is not None:
                fractions[position] = _Fraction(ring(sp.QQ(*ratio.as_integer_ratio())), Counter())
            elif op in _ARITHMETIC and position not in apart:
                fractions[position] = _OPERATIONS[op](*(fractions[arg] for arg in args))
            elif position not in apart and (degree := _whole_degree(pool, position)):
                fractions[position] = functools.reduce(_times, [fractions[args[0]]] * degree)
            elif len(atoms) < _MOST_ATOMS:
                fractions[position] = _Fraction(ring.gens[len(atoms)], Counter())
                atoms.append(pool.term(position))
            else:
                return None
    except _NoFraction:
        return None
    above, below = fractions[root]
    places = [place for place, atom in enumerate(atoms) if atom.position in apart]
    rest = ring({degrees: size for degrees, size in above.terms() if any(degrees[at] for at in places)})
    parts = [_Fraction(part, below) for part in (above - rest, rest) if part]
    return total([_written(part, atoms, pool) for part in parts]).position if parts else pool.constant(0)


def is_arithmetic(pool: Pool, position: int) -> bool:
    return pool[position].op in _ARITHMETIC or bool(_whole_degree(pool, position))


def _whole_degree(pool: Pool, position: int) -> int:
    node = pool[position]
    exponent = pool[node.args[1]].constant if node.op is Op.POW else None
    return int(exponent) if exponent and exponent.is_whole and 0 < float(exponent) <= _LARGEST_DEGREE else 0


def _arithmetic_parts(pool: Pool, root: int, apart: Collection[int]) -> list[int]:
    reached = {root}
    for position in reversed(pool.parts([root])):
        if position in reached and position not in apart and is_arithmetic(pool, position):
            reached.update(pool[position].args)
    return sorted(reached)


def _multiplied(polynomial: Any, factors: Counter[Any]) -> Any:
    for factor in factors.elements():
        polynomial *= factor
        if len(polynomial) > _MOST_TERMS or max(polynomial.degrees()) > 2 * _LARGEST_DEGREE:
            raise _NoFraction
    return polynomial


def _plus(a: _Fraction, b: _Fraction) -> _Fraction:
    below = a.below | b.below
    return _Fraction(_multiplied(a.above, below - a.below) + _multiplied(b.above, below - b.below), below)


def _times(a: _Fraction, b: _Fraction) -> _Fraction:
    return _Fraction(_multiplied(a.above, Counter([b.above])), a.below + b.below)


def _over(a: _Fraction, b: _Fraction) -> _Fraction:
    if not b.above:
        raise _NoFraction
    scale, factors = _factored(b.above)
    return _Fraction(_multiplied(a.above, b.below - a.below) / scale, (a.below - b.below) + factors)


_OPERATIONS: dict[Op, Any] = {
    Op.NEG: lambda a: _Fraction(-a.above, a.below),
    Op.ADD: _plus,
    Op.MUL: _times,
    Op.DIV: _over,
}


def _factored(polynomial: Any) -> tuple[Any, Counter[Any]]:
    """A number, and monic factors."""
    ring, factors = polynomial.ring, Counter[Any]()
    common = tuple(map(min, zip(*polynomial.itermonoms(), strict=True)))
    factors.update({atom: degree for atom, degree in zip(ring.gens, common, strict=False) if degree})
    rest = polynomial.quo_term((common, ring.domain.one))
    degrees = [degree for degree in rest.degrees() if degree > 0]
    is_short = len(degrees) == 1 or (
        len(rest) <= _MOST_FACTORED_TERMS and len(degrees) <= _MOST_FACTORED_ATOMS
    )
    if is_short and 1 < sum(degrees) <= _LARGEST_DEGREE // len(degrees):
        # SymPy's time grows with the ring's variables, used or not.
        used = [symbol for symbol, degree in zip(ring.symbols, rest.degrees(), strict=True) if degree]
        for factor, degree in rest.set_ring(ring.clone(symbols=tuple(used))).factor_list()[1]:
            factors[factor.set_ring(ring).monic()] += degree
    elif degrees:
        factors[rest.monic()] += 1
    return polynomial.LC, factors


def _written(fraction: _Fraction, atoms: list[Term], pool: Pool) -> Term:
    def number(value: Any) -> Term:
        return pool.term(pool.constant(Constant.ratio(int(value.numerator), int(value.denominator))))

    def raised(base: Term, degree: int) -> Term:
        return power(base, base.lift(degree))

    def monomial(size: Any, factors: list[Term]) -> Term:
        return product(factors if size == 1 and factors else [number(size), *factors])

    def polynomial(terms: Any) -> Term:
        return total(
            [
                monomial(size, [raised(atom, n) for atom, n in zip(atoms, degrees, strict=False) if n])
                for degrees, size in terms.terms()
            ]
        )

    scale, above = _factored(fraction.above)
    numerator, denominator = (
        [raised(polynomial(factor), degree) for factor, degree in factors.items()]
        for factors in (above - fraction.below, fraction.below - above)
    )
    result = monomial(scale, numerator)
    return result / functools.reduce(operator.mul, denominator) if denominator else result
