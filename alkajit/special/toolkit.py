"""Helpers for writing expansions. Expansions are not optimised: each operator is exactly one operation."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from fractions import Fraction
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Builder, Constant, Kind, Op, Term
from alkajit.ir.loops import LoopBuilder
from alkajit.ir.terms import Operand


class Precision(NamedTuple):
    """The floating-point format that an expansion is built for."""

    name: str  # of the dtype
    bits: int
    epsilon: float  # the largest relative error of a rounding
    smallest: float  # normal number
    largest: float

    def pick(self, double: Any, single: Any) -> Any:
        return double if self.name == "float64" else single


class PreciseBuilder(Builder):
    """A builder that knows the precision of its program."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__()
        info = np.finfo(dtype)
        limits = map(float, (info.epsneg, info.tiny, info.max))
        self.precision = Precision(dtype.name, info.nmant + 1, *limits)


def precision_of(x: Term) -> Precision:
    assert isinstance(x.builder, PreciseBuilder)
    return x.builder.precision


def high_and_low(x: Term, number: Constant | str) -> tuple[float, Term]:
    """Split a constant or a decimal string into its nearest value in the precision of x, and the rest."""
    exact = Constant.ratio(*Fraction(number).as_integer_ratio()) if isinstance(number, str) else number
    high = exact.rounded(np.dtype(precision_of(x).name))
    return high, x.lift(exact) - high


def mul_add(a: Term, b: Operand, c: Operand) -> Term:
    """a*b + c, fused where that is quick. `Op.FMA` always fuses."""
    return a.apply(Op.MULADD, b, c)


def with_sign_of(x: Term, value: Term) -> Term:
    """The value, negated where x is negative."""
    return (x < 0).choose(-value, value)


def polynomial(x: Term, coefficients: Sequence[Operand]) -> Term:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    return functools.reduce(lambda sum, c: mul_add(x, sum, c), coefficients[-2::-1], x.lift(coefficients[-1]))


def fitted(name: str, x: Term) -> Term:
    """Evaluate the polynomial "family.name" that tools/fits made for the precision of x."""
    family, key = name.split(".")
    fit = _fits(family)[key]
    return polynomial(_variable(fit, x), fit[precision_of(x).name])


def fitted_in_two(name: str, x: Term, y: Term) -> Term:
    """Evaluate a polynomial in y whose coefficients are the fits "family.name0", "family.name1"... in x."""
    family, key = name.split(".")
    candidates = (_fits(family).get(f"{key}{power}") for power in itertools.count())
    fits = list(itertools.takewhile(bool, candidates))
    columns = [fit[precision_of(x).name] for fit in fits]
    rows = ([fit[k] if k < len(fit) else 0 for fit in columns] for k in range(max(map(len, columns))))
    # A constant y folds away.
    return polynomial(_variable(fits[0], x), [polynomial(y, np.trim_zeros(row, "b")) for row in rows])


def cases(*pieces: tuple[Term, Operand], otherwise: Operand) -> Term:
    """A piecewise function: the value of the first true condition. Costly values are computed lazily."""
    value = pieces[0][0].lift(otherwise)
    for condition, taken in reversed(pieces):
        value = condition.choose(taken, value)
    return value


def iterate(count: Term | int, initial: Sequence[Term], step: Callable[..., Sequence[Term]]) -> list[Term]:
    """Build a loop, and return its last state. `step` maps the iteration's number and the state to the next.

    After the state, `step` may return a continue condition. A `count` that is a term is rounded down, and
    must lie between 0 and a bound in every lane, whether the result is used or not: see `bounded`.
    """
    builder, slots = initial[0].builder, len(initial)
    loop = LoopBuilder(Term(builder, builder.counter()))
    trip_count = count.apply(Op.TO_INT) if isinstance(count, Term) else initial[0].lift(count, Kind.INT)
    returned = step(loop.counter.apply(Op.TO_REAL), *map(loop.carry, initial))
    return list(loop.finish(trip_count, returned[:slots], *returned[slots:]))


def bounded(count: Term, limit: float) -> Term:
    """Make a trip count safe: 0 where it is negative, above `limit`, or NaN."""
    return ((count >= 0) & (count <= limit)).choose(count, 0)


def _variable(fit: Any, x: Term) -> Term:
    """x, shifted and scaled to the variable of the fit's polynomial."""
    shifted: Term = x - fit["center"] if fit["center"] else x
    return shifted if fit["scale"] == 1 else shifted * float(fit["scale"])


@functools.cache
def _fits(family: str) -> Any:
    return json.loads(resources.files(__package__).joinpath("fits", f"{family}.json").read_text())
