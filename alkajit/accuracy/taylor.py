"""Replace a subexpression by its truncated series, within the radius where the remainder is negligible."""

import contextlib
import functools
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
from .constants import ExactConstants, as_float, as_fraction, longest_ratio
from .fractions import is_arithmetic, over_one_denominator
from .intervals import Intervals
from .oracle import true_value
from .pool import CandidatePool
from .power_series import FUNCTIONS, NOISE_BITS, NoSeries, Series, mp
from .scoring import Values

_MAX_TERMS = 16
_EXTRA_TERMS = 4  # terms past the truncation, from which the remainder is estimated
_REMAINDER = 2.0**-54
_NOISE = mp.ldexp(1, -NOISE_BITS)
_LONGEST_RATIO_BITS = 160  # of a coefficient that stays exact
_MAX_CENTRES = 3
_MAX_CANCELLATION = 16
_NEWTON_STEPS = 80
_LONGEST_STEP = 0.75  # relative to the place. A longer one may have stopped short of a zero at 0.
_MAX_EXPONENT = 64
_MAX_RADIUS = 4  # further out, terms of alternating signs cancel
_TAIL_ORDERS = (2, 3, 4, 5)  # at which the tails start
_SMALL_OPERAND = 0.25
_MAX_CALLS = 4


class _Side(NamedTuple):
    """One side of a centre of expansion. The variable is centre + sign*t, or sign/t about infinity."""

    centre: float
    sign: int

    def distance(self, value: Any) -> Any:
        """The t at which the variable has this value. It is negative on the other side."""
        return np.divide(self.sign, value) if math.isinf(self.centre) else self.sign * (value - self.centre)


class _Truncated(NamedTuple):
    """A series in t, truncated so that its remainder is below rounding within `radius`."""

    start: Fraction
    terms: tuple[Any, ...]
    radius: float  # a power of two, or infinity if it covers the whole side

    def covers(self, distances: Floats) -> Mask:
        """Mask the values of t at which the series is usable: within its radius, with little cancellation."""
        terms = np.array([float(term / self.terms[0]) for term in self.terms[::-1]])
        is_stable = abs(np.polyval(terms, distances)) * _MAX_CANCELLATION > np.polyval(abs(terms), distances)
        return (distances >= 0) & (distances < self.radius) & is_stable


class Branch(NamedTuple):
    """A truncated series as an IR value, and the conditions under which it may replace its expression."""

    conditions: list[Term]
    value: Term


class SeriesExpander:
    """Builds candidates from Taylor, Laurent or Puiseux series in one subexpression, the variable."""

    def __init__(self, pool: CandidatePool, intervals: Intervals, constants: ExactConstants) -> None:
        self._pool, self._intervals, self._constants = pool, intervals, constants
        self._known: dict[tuple[int, _Side], dict[int, Series]] = {}

    def dominators(self, root: int) -> list[int]:
        """The subexpressions that lie on every path from `root` to an input, the nearest to `root` last."""
        dominators: dict[int, set[int]] = {}
        for position in self._pool.subgraph([root]):
            node = self._pool[position]
            if node.constant is None:
                below = [dominators[arg] for arg in node.args if arg in dominators]
                dominators[position] = {position}.union(set.intersection(*below) if below else ())
        return sorted(dominators.get(root, set()) - {root})

    def split(self, root: int, variable: int, order: int) -> tuple[Term, Branch] | None:
        """Expand `root` about 0, and return the terms of degree below `order` and the remainder's series."""
        side = _Side(0, 1 if self._intervals.range(variable).high > 0 else -1)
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
        """Yield versions of `root` that switch to a series near `places`, the variable's worst values."""
        for _ in range(_MAX_CENTRES):
            if not len(places):
                return
            for centre in self._centres(root, variable, float(places[0])):
                sides = self._sides(root, variable, centre)
                covered = np.zeros(len(places), bool)
                for side, series in sides.items():
                    covered |= series.covers(side.distance(places))
                if covered[0]:
                    candidate = self._pool.term(root)
                    for branch in self._branches(variable, sides):
                        candidate = self._pool.where(*branch, candidate)
                    yield candidate.position
                    places = places[~covered]
                    break
            else:
                return

    def with_tails(self, root: int, values: Values, point: int) -> Iterator[int]:
        """Yield versions of a multivariate sum in which calls with small operands at `point` are expanded.

        Each such call becomes its leading Taylor terms, which then cancel exactly, plus a remainder series.
        """
        pool = self._pool
        fraction = pool.term(over_one_denominator(pool, root) or root)
        numer, *denom = fraction.operands if fraction.node.op is Op.DIV else [fraction]
        calls = {
            call: small[-1]
            for call in pool.subgraph([numer.position])
            if pool[call].args and not is_arithmetic(pool, call)
            if (small := [u for u in self.dominators(call) if abs(values[u][point]) < _SMALL_OPERAND])
        }
        for order in _TAIL_ORDERS if len(calls) <= _MAX_CALLS else ():
            replacements: dict[int, int] = {}
            tails: set[int] = set()
            conditions: dict[int, Term] = {}
            for call, variable in calls.items():
                if split := self.split(call, variable, order):
                    head, (needed, tail) = split
                    head = pool.term(pool.replaced(head.position, replacements))
                    replacements[call] = (head + tail).position
                    tails.add(tail.position)
                    conditions |= {condition.position: condition for condition in needed}
            expanded = pool.replaced(numer.position, replacements)
            if tails and (cancelled := over_one_denominator(pool, expanded, tails)) is not None:
                quotient = functools.reduce(operator.truediv, denom, pool.term(cancelled))
                yield pool.where(list(conditions.values()), quotient, pool.term(root)).position

    def _centres(self, root: int, variable: int, place: float) -> Iterator[float]:
        """Yield expansion points near `place`: 0 or infinity, a round number, and a zero of `root`."""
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
        """Expand `root` on each side of `centre` that is in the variable's range and has a series."""
        low, high, _ = self._intervals.range(variable)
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
        for position in self._pool.subgraph([root], known):
            op, args, *_ = node = self._pool[position]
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
        """Whether the series matches mpmath's value of `root` at t = radius, 0.6 * radius and 0."""
        pool = self._pool
        program = pool.program(pool.replaced(root, {variable: pool.input(0)}))
        is_far = math.isinf(side.centre)  # `root` may branch at a finite centre, so t = 0 is tested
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
        """One branch for each side, or a single one if both sides have the same polynomial and radius."""
        u, found = self._pool.term(variable), []
        low, high, _ = self._intervals.range(variable)
        centre = next(iter(sides)).centre
        is_far = math.isinf(centre)
        offset = u - centre if centre and not is_far else u
        branches = {
            side.sign: (self._polynomial(offset, side, series), series.radius)
            for side, series in sides.items()
        }
        if len({(value.position, radius) for value, radius in branches.values()}) == 1 and len(branches) == 2:
            groups = [(abs(offset), True, *branches[1])]
        else:
            middle = 0 if is_far else centre
            is_alone = low >= middle or high <= middle
            groups = [
                (offset if sign > 0 else -offset, is_alone, *branch) for sign, branch in branches.items()
            ]
        for size, is_alone, value, radius in groups:
            conditions = [] if is_alone else [size >= 0]
            if math.isfinite(radius):
                conditions = [size > 1 / radius] if is_far else [*conditions, size < radius]
            found.append(Branch(conditions, value))
        return found

    def _polynomial(self, offset: Term, side: _Side, series: _Truncated) -> Term:
        """Build the series in IR, in Horner's form in `offset`, the signed distance from the centre."""
        start, is_far = series.start, math.isinf(side.centre)
        sign = side.sign if start.denominator == 1 else 1
        base = offset if sign == side.sign else -offset  # with integer powers, both sides can share it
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
        if (exact := self._constants(constant)) is None or longest_ratio(exact) > _LONGEST_RATIO_BITS:
            rounded = as_float(constant)
            self._constants.define(constant := Constant(*rounded._mpf_), rounded)
        return constant


def _small_ratio(constant: Constant | None) -> Fraction | None:
    ratio = as_fraction(constant) if constant else None
    return ratio if ratio and abs(ratio) <= _MAX_EXPONENT else None


def _truncated(series: Series, extent: float) -> _Truncated:
    """Keep the fewest terms that are accurate for t up to `extent`, or else up to the largest t possible."""
    if not series.terms[0] or len(series.terms) <= _EXTRA_TERMS:
        raise NoSeries
    logarithms = np.array([math.log2(term.man) + term.exp if term else -np.inf for term in series.terms])
    orders = np.arange(len(logarithms))
    longest = min([len(orders) - _EXTRA_TERMS, *np.flatnonzero(logarithms > -np.inf)[_MAX_TERMS:]])
    widest = math.floor(math.log2(min(series.radius, _MAX_RADIUS) or math.ulp(0)))
    radii = [extent] if extent <= 2.0**widest else []
    for radius in radii + [2.0**octave for octave in range(widest, -1000, -1) if 2.0**octave < extent]:
        sizes = logarithms + orders * math.log2(radius)
        remainders = np.exp2(sizes - sizes[:2].max())[::-1].cumsum()[::-1]
        if remainders[longest] < _REMAINDER:
            terms = tuple(series.terms[: int(np.argmax(remainders < _REMAINDER))])
            return _Truncated(series.start, terms, math.inf if radius == extent else radius)
    raise NoSeries
