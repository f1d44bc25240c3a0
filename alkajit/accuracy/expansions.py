"""Replaces a part of a formula by its series, as far out as the remainder is below rounding."""

import contextlib
import math
import operator
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from alkajit.frontend.functions.arithmetic import power
from alkajit.ir import Constant, Op, Term
from alkajit.ir.analysis.error_bounds import Floats, Mask
from alkajit.ir.constants import evaluate
from .names import Names, as_float, as_fraction, longest_ratio
from .oracle import true_value
from .pool import Pool
from .power_series import FUNCTIONS, NOISE_BITS, NoSeries, Series, mp
from .signs import Signs

_MOST_TERMS = 16
_WITNESSES = 4  # known orders that are left out, to show the size of the remainder
_REMAINDER = 2.0**-54
_NOISE = mp.ldexp(1, -NOISE_BITS)
_LONGEST_RATIO_BITS = 160  # of a coefficient that stays exact
_MOST_CENTRES = 3
_MOST_CANCELLATION = 16
_NEWTON_STEPS = 80
_LONGEST_STEP = 0.75  # as a share of the place. A longer one may have stopped short of a zero at 0.
_LARGEST_EXPONENT = 64
_LARGEST_RADIUS = 4  # further out, terms of alternating signs cancel


class _Side(NamedTuple):
    """The variable is centre + sign*t, or sign/t about infinity."""

    centre: float
    sign: int

    def distance(self, value: Any) -> Any:
        """The t at which the variable has this value. It is negative on the other side."""
        return np.divide(self.sign, value) if math.isinf(self.centre) else self.sign * (value - self.centre)


class _Truncated(NamedTuple):
    start: Fraction
    terms: tuple[Any, ...]
    radius: float  # a power of two, or infinity if it serves the whole side

    def serves(self, distances: Floats) -> Mask:
        """Within the radius, where its own terms do not cancel."""
        terms = np.array([float(term / self.terms[0]) for term in self.terms[::-1]])
        holds_up = abs(np.polyval(terms, distances)) * _MOST_CANCELLATION > np.polyval(abs(terms), distances)
        return (distances >= 0) & (distances < self.radius) & holds_up


class Branch(NamedTuple):
    conditions: list[Term]
    form: Term


class Expansions:
    def __init__(self, pool: Pool, signs: Signs, names: Names) -> None:
        self._pool, self._signs, self._names = pool, signs, names
        self._known: dict[tuple[int, _Side], dict[int, Series]] = {}

    def gates(self, root: int) -> list[int]:
        """The parts through which alone `root` depends on the inputs, the nearest last."""
        gates: dict[int, set[int]] = {}
        for position in self._pool.parts([root]):
            node = self._pool[position]
            if node.constant is None:
                below = [gates[arg] for arg in node.args if arg in gates]
                gates[position] = {position}.union(set.intersection(*below) if below else ())
        return sorted(gates.get(root, set()) - {root})

    def split(self, root: int, variable: int, order: int) -> tuple[Term, Branch] | None:
        """The terms of the series about zero that come before this order, and the series of the rest."""
        side = _Side(0, 1 if self._signs.range(variable).high > 0 else -1)
        with contextlib.suppress(NoSeries):
            series = self._series(root, variable, side)
            if series.start < order and series.start.denominator == 1 and series.terms[0]:
                first = _Truncated(series.start, tuple(series.terms[: int(order - series.start)]), math.inf)
                head = self._polynomial(self._pool.term(variable), side, first)
                sides = self._sides((self._pool.term(root) - head).position, variable, 0)
                if sides and len(branches := self._branches(variable, sides)) == 1:
                    return head, branches[0]
        return None

    def around(self, root: int, variable: int, places: Floats) -> Iterator[int]:
        """Forms equal to `root` that use a series at some of the variable's `places`, the worst first."""
        for _ in range(_MOST_CENTRES):
            if not len(places):
                return
            for centre in self._centres(root, variable, float(places[0])):
                sides = self._sides(root, variable, centre)
                covered = np.zeros(len(places), bool)
                for side, series in sides.items():
                    covered |= series.serves(side.distance(places))
                if covered[0]:
                    form = self._pool.term(root)
                    for branch in self._branches(variable, sides):
                        form = self._pool.where(*branch, form)
                    yield form.position
                    places = places[~covered]
                    break
            else:
                return

    def _centres(self, root: int, variable: int, place: float) -> Iterator[float]:
        """The simplest first, and last the zero beside `place`."""
        yield 0.0 if abs(place) < 2 else math.inf
        if math.isfinite(place) and place:
            with contextlib.suppress(NoSeries):
                terms = self._series(root, variable, _Side(place, 1)).terms
                scaled = [float(term * mp.mpf(place) ** k / terms[0]) for k, term in enumerate(terms)]
                polynomial, step = np.polynomial.Polynomial(scaled), 0.0
                if (short := float(f"{place:.3g}")).is_integer() or short * 16 % 1 == 0:
                    yield short
                for _ in range(_NEWTON_STEPS):
                    step -= np.nan_to_num(polynomial(step) / polynomial.deriv()(step))
                if abs(step) < _LONGEST_STEP:
                    yield float(place + place * step)

    def _sides(self, root: int, variable: int, centre: float) -> dict[_Side, _Truncated]:
        """The series on each side of the centre that the variable reaches."""
        low, high, _ = self._signs.range(variable)
        found = {}
        for side in (_Side(centre, 1), _Side(centre, -1)):
            ends = [side.distance(end) for end in (low, high)]
            if max(ends) > 0 or (math.isinf(centre) and max(side.sign * low, side.sign * high) > 0):
                extent = math.inf if math.isinf(centre) and low <= 0 <= high else max(ends)
                with contextlib.suppress(NoSeries):
                    series = _truncated(self._series(root, variable, side), extent)
                    if self._agrees(root, variable, side, series, min(series.radius, extent)):
                        found[side] = series
        return found

    def _series(self, root: int, variable: int, side: _Side) -> Series:
        if math.isinf(side.centre):
            first = Series(Series.polynomial(side.sign).terms, Fraction(-1))
        else:
            first = Series.polynomial(side.centre, side.sign)
        known = self._known.setdefault((variable, side), {variable: first})
        for position in self._pool.parts([root], [variable]):
            op, args, *_ = node = self._pool[position]
            if position in known:
                continue
            if node.constant is not None and node.constant.is_finite:
                known[position] = Series.polynomial(mp.make_mpf(tuple(node.constant)))
            elif op is Op.POW and (exponent := _small_ratio(self._pool[args[1]].constant)):
                known[position] = known[args[0]] ** exponent
            elif op in FUNCTIONS:
                known[position] = FUNCTIONS[op](*(known[arg] for arg in args))
            else:
                raise NoSeries
        return known[root]

    def _agrees(self, root: int, variable: int, side: _Side, series: _Truncated, radius: float) -> bool:
        """With mpmath, at the rim and within it. At the centre, a condition may pick another branch."""
        pool = self._pool
        program = pool.program(pool.replaced(root, {variable: pool.input(0)}))
        is_far = math.isinf(side.centre)
        for t in map(mp.mpf, [radius, radius * 0.6, *([] if is_far or series.start < 0 else [0])]):
            place = side.sign / t if is_far else side.centre + side.sign * t
            truth = mp.make_mpf(tuple(true_value(program, [Constant(*place._mpf_)])))
            scale = t ** (mp.mpf(series.start.numerator) / series.start.denominator)
            value, size = (
                scale * mp.polyval(terms[::-1], t) for terms in (series.terms, list(map(abs, series.terms)))
            )
            if not abs(value - truth) <= 2 * _REMAINDER * size + _NOISE and (t or not mp.isnan(truth)):
                return False
        return True

    def _branches(self, variable: int, sides: dict[_Side, _Truncated]) -> list[Branch]:
        """One for each side, or one for both."""
        u, found = self._pool.term(variable), []
        low, high, _ = self._signs.range(variable)
        centre = next(iter(sides)).centre
        is_far = math.isinf(centre)
        offset = u - centre if centre and not is_far else u
        branches = {
            side.sign: (self._polynomial(offset, side, series), series.radius)
            for side, series in sides.items()
        }
        if len({(form.position, radius) for form, radius in branches.values()}) == 1 and len(branches) == 2:
            groups = [(abs(offset), True, *branches[1])]
        else:
            middle = 0 if is_far else centre
            is_alone = low >= middle or high <= middle
            groups = [
                (offset if sign > 0 else -offset, is_alone, *branch) for sign, branch in branches.items()
            ]
        for size, is_alone, form, radius in groups:
            conditions = [] if is_alone else [size >= 0]
            if math.isfinite(radius):
                conditions = [size > 1 / radius] if is_far else [*conditions, size < radius]
            found.append(Branch(conditions, form))
        return found

    def _polynomial(self, offset: Term, side: _Side, series: _Truncated) -> Term:
        """By Horner's rule. Whole powers are of the signed offset, so that both sides get one form."""
        start, is_far = series.start, math.isinf(side.centre)
        sign = side.sign if start.denominator == 1 else 1
        base = offset if sign == side.sign else -offset
        orders = [k for k, term in enumerate(series.terms) if term]

        def scaled(value: Term, degree: Fraction | int) -> Term:
            factor = power(base, base.lift(Constant.ratio(*abs(Fraction(degree)).as_integer_ratio())))
            if (degree < 0) != is_far:
                return value / factor if degree else value
            return value if not degree else factor if value.is_constant(1) else value * factor

        result = None
        for k, higher in reversed(list(zip(orders, [*orders[1:], 0], strict=True))):
            term = base.lift(self._coefficient(series.terms[k] * sign ** (int(start + k) % 2)))
            result = term if result is None else term + scaled(result, higher - k)
        assert result is not None
        return scaled(result, start)

    def _coefficient(self, value: Any) -> Constant:
        constant = evaluate(operator.pos, [Constant(*value._mpf_)])
        if (name := self._names(constant)) is None or longest_ratio(name) > _LONGEST_RATIO_BITS:
            rounded = as_float(constant)
            self._names.define(constant := Constant(*rounded._mpf_), rounded)
        return constant


def _small_ratio(constant: Constant | None) -> Fraction | None:
    ratio = as_fraction(constant) if constant else None
    return ratio if ratio and abs(ratio) <= _LARGEST_EXPONENT else None


def _truncated(series: Series, extent: float) -> _Truncated:
    """The fewest terms that serve up to `extent`, or else the largest radius that the most terms serve."""
    if not series.terms[0] or len(series.terms) <= _WITNESSES:
        raise NoSeries
    logarithms = np.array([math.log2(term.man) + term.exp if term else -np.inf for term in series.terms])
    orders = np.arange(len(logarithms))
    longest = min([len(orders) - _WITNESSES, *np.flatnonzero(logarithms > -np.inf)[_MOST_TERMS:]])
    widest = math.floor(math.log2(min(series.reach, _LARGEST_RADIUS) or math.ulp(0)))
    radii = [extent] if extent <= 2.0**widest else []
    for radius in radii + [2.0**octave for octave in range(widest, -1000, -1) if 2.0**octave < extent]:
        sizes = logarithms + orders * math.log2(radius)
        remainders = np.exp2(sizes - sizes[:2].max())[::-1].cumsum()[::-1]
        if remainders[longest] < _REMAINDER:
            count = int(np.argmax(remainders < _REMAINDER))
            return _Truncated(
                series.start, tuple(series.terms[:count]), math.inf if radius == extent else radius
            )
    raise NoSeries
