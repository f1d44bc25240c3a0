"""Rational normal form: put a formula over one denominator and factor it, so that terms cancel exactly.

Rewrite rules can do the same, but only in many steps, each of which multiplies the size of the e-graph.
"""

import functools
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sympy as sp

from alkajit.frontend.functions.arithmetic import power, product, total
from alkajit.ir import Constant, Op, Term
from alkajit.ir.analysis.reach import reached
from .constants import as_fraction
from .pool import CandidatePool

_MAX_ATOMS = 10
_MAX_TERMS = 150
_MAX_FACTORED_TERMS = 16
_MAX_FACTORED_ATOMS = 4
_MAX_DEGREE = 32


class _Fraction(NamedTuple):
    """A rational function with a factored denominator."""

    numer: Any  # a polynomial
    denom: Counter[Any]  # monic factors, with their multiplicities


class _NoFraction(Exception):
    """Raised when the fraction would be too large, or a divisor is zero."""


@functools.cache
def _ring() -> Any:
    return sp.ring(f"a:{_MAX_ATOMS}", sp.QQ)[0]


def over_one_denominator(pool: CandidatePool, root: int, apart: Collection[int] = ()) -> int | None:
    """Rewrite `root` as one quotient of factored polynomials, or return None if that would be large.

    Non-arithmetic nodes count as variables. So do those in `apart`, and terms with them get a second
    quotient.
    """
    ring, atoms = _ring(), list[Term]()
    fractions: dict[int, _Fraction] = {}
    nodes = reached([root], lambda at: pool[at].args if at not in apart and is_arithmetic(pool, at) else ())
    try:
        for position in sorted(nodes):
            op, args, *_ = node = pool[position]
            if node.constant is not None and (ratio := as_fraction(node.constant)) is not None:
                fractions[position] = _Fraction(ring(sp.QQ(*ratio.as_integer_ratio())), Counter())
            elif op in _ARITHMETIC and position not in apart:
                fractions[position] = _ARITHMETIC[op](*(fractions[arg] for arg in args))
            elif position not in apart and (degree := _integer_degree(pool, position)):
                fractions[position] = functools.reduce(_times, [fractions[args[0]]] * degree)
            elif len(atoms) < _MAX_ATOMS:
                fractions[position] = _Fraction(ring.gens[len(atoms)], Counter())
                atoms.append(pool.term(position))
            else:
                return None
    except _NoFraction:
        return None
    numer, denom = fractions[root]
    places = [place for place, atom in enumerate(atoms) if atom.position in apart]
    rest = ring({degrees: coeff for degrees, coeff in numer.terms() if any(degrees[at] for at in places)})
    terms = [_as_term(_Fraction(part, denom), atoms, pool) for part in (numer - rest, rest) if part]
    return total(terms).position if terms else pool.constant(0)


def is_arithmetic(pool: CandidatePool, position: int) -> bool:
    return pool[position].op in _ARITHMETIC or bool(_integer_degree(pool, position))


def _integer_degree(pool: CandidatePool, position: int) -> int:
    node = pool[position]
    exponent = pool[node.args[1]].constant if node.op is Op.POW else None
    return int(exponent) if exponent and exponent.is_integer and 0 < float(exponent) <= _MAX_DEGREE else 0


def _multiplied(polynomial: Any, factors: Counter[Any]) -> Any:
    for factor in factors.elements():
        polynomial *= factor
        if len(polynomial) > _MAX_TERMS or max(polynomial.degrees()) > 2 * _MAX_DEGREE:
            raise _NoFraction
    return polynomial


def _plus(a: _Fraction, b: _Fraction) -> _Fraction:
    denom = a.denom | b.denom
    return _Fraction(_multiplied(a.numer, denom - a.denom) + _multiplied(b.numer, denom - b.denom), denom)


def _times(a: _Fraction, b: _Fraction) -> _Fraction:
    return _Fraction(_multiplied(a.numer, Counter([b.numer])), a.denom + b.denom)


def _over(a: _Fraction, b: _Fraction) -> _Fraction:
    if not b.numer:
        raise _NoFraction
    scale, factors = _factored(b.numer)
    return _Fraction(_multiplied(a.numer, b.denom - a.denom) / scale, (a.denom - b.denom) + factors)


_ARITHMETIC: dict[Op, Any] = {
    Op.NEG: lambda a: _Fraction(-a.numer, a.denom),
    Op.ADD: _plus,
    Op.MUL: _times,
    Op.DIV: _over,
}


def _factored(polynomial: Any) -> tuple[Any, Counter[Any]]:
    """The leading coefficient, and the monic factors with their multiplicities."""
    ring, factors = polynomial.ring, Counter[Any]()
    common = tuple(map(min, zip(*polynomial.itermonoms(), strict=True)))
    factors.update({atom: degree for atom, degree in zip(ring.gens, common, strict=False) if degree})
    rest = polynomial.quo_term((common, ring.domain.one))
    degrees = [degree for degree in rest.degrees() if degree > 0]
    is_short = len(rest) <= _MAX_FACTORED_TERMS and len(degrees) <= _MAX_FACTORED_ATOMS
    if (is_short or len(degrees) == 1) and 1 < sum(degrees) <= _MAX_DEGREE // len(degrees):
        # SymPy's time grows with the ring's variables, used or not.
        used = [symbol for symbol, degree in zip(ring.symbols, rest.degrees(), strict=True) if degree]
        for factor, degree in rest.set_ring(ring.clone(symbols=tuple(used))).factor_list()[1]:
            factors[factor.set_ring(ring).monic()] += degree
    elif degrees:
        factors[rest.monic()] += 1
    return polynomial.LC, factors


def _as_term(fraction: _Fraction, atoms: list[Term], pool: CandidatePool) -> Term:
    def number(value: Any) -> Term:
        return pool.term(pool.constant(Constant.ratio(int(value.numerator), int(value.denominator))))

    def raised(base: Term, degree: int) -> Term:
        return power(base, base.lift(degree))

    def powers(degrees: Sequence[int]) -> list[Term]:
        return [raised(atom, n) for atom, n in zip(atoms, degrees, strict=False) if n]

    def monomial(coeff: Any, factors: list[Term]) -> Term:
        return product(factors if coeff == 1 and factors else [number(coeff), *factors])

    def polynomial(terms: Any) -> Term:
        return total([monomial(coeff, powers(degrees)) for degrees, coeff in terms.terms()])

    scale, numer = _factored(fraction.numer)
    numerator, denominator = (
        [raised(polynomial(factor), degree) for factor, degree in factors.items()]
        for factors in (numer - fraction.denom, fraction.denom - numer)
    )
    result = monomial(scale, numerator)
    return result / functools.reduce(operator.mul, denominator) if denominator else result
