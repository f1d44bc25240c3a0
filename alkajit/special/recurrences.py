"""Products and three-term recurrences of a length given at the call, whose values may leave the range."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from alkajit.ir import Op, Term
from alkajit.ir.terms import Operand
from .integers import is_whole
from .toolkit import bounded, cases, iterate, mul_add, precision_of

MOST_STEPS = 10**6
_MOST_WRITTEN_OUT = 12
_MOST_PLAIN = 128
_MOST_UNITS = 8  # so many span the whole range


def is_count(n: Term) -> Term:
    return (n >= 0) & (n <= MOST_STEPS) & is_whole(n)


def is_short(count: Term) -> bool:
    return count.constant is not None and abs(float(count.constant)) <= _MOST_WRITTEN_OUT


def repeat(count: Term, state: Sequence[Term], step: Callable[..., Sequence[Term]]) -> Sequence[Term]:
    """As `iterate`, for any count. Few steps are written out, so that their coefficients are constants."""
    count = bounded(count, MOST_STEPS)
    if count.constant is None or not is_short(count):
        return iterate(count, state, step)
    for k in range(int(float(count.constant))):
        state = step(count.lift(k), *state)
    return state


def unit_of(x: Term) -> float:
    """Its cube is just in range."""
    return float(2 ** precision_of(x).pick(340, 42))


class Scaled(NamedTuple):
    """mantissa * unit**units. Each step moves the mantissa towards the sizes from 1 to the unit."""

    mantissa: Term
    units: Term

    @classmethod
    def of(cls, x: Term) -> "Scaled":
        return cls(x, x.lift(0))

    @classmethod
    def exp(cls, x: Term) -> "Scaled":
        step = math.log(unit_of(x))
        units = (x / step).apply(Op.FLOOR)
        return cls(mul_add(units, -step, x).apply(Op.EXP), units)

    def times(self, count: Term, factor: Callable[[Term], Term]) -> "Scaled":
        """With the factors at 0, 1, ... count - 1, which may have any size."""
        unit = unit_of(count)

        def step(k: Term, mantissa: Term, units: Term) -> list[Term]:
            value = factor(k)
            is_large, is_small = abs(value) > unit, abs(value) < 1 / unit
            mantissa *= value * cases((is_large, unit**-2), (is_small, unit**2), otherwise=1)
            scale, change = _rescaling(abs(mantissa))
            return [mantissa * scale, units + change + cases((is_large, 2), (is_small, -2), otherwise=0)]

        (plain,) = repeat(_if_few(count), [self.mantissa], lambda k, value: [value * factor(k)])
        return self._either(count, plain, Scaled(*iterate(bounded(count, MOST_STEPS), self, step)))

    def recur(self, count: Term, other: Operand, step: Callable[..., Sequence[Term]]) -> "Scaled":
        """`step` is linear in this value and another, and multiplies them by no more than the unit."""
        start = [self.mantissa, count.lift(other)]
        units, value, _ = rescaled(count, self.units, start, step)
        return self._either(count, repeat(_if_few(count), start, step)[0], Scaled(value, units))

    def _either(self, count: Term, plain: Term, scaled: "Scaled") -> "Scaled":
        """Rescaling doubles the time, so it is left to the points whose plain result is huge or tiny."""
        unit = unit_of(count)
        serves = (count <= _MOST_PLAIN) & (abs(plain) < unit) & (abs(plain) > 1 / unit)
        return Scaled(*map(serves.choose, (plain, self.units), scaled))

    @property
    def value(self) -> Term:
        unit = unit_of(self.units)
        factor = (self.units < 0).choose(1 / unit, unit)
        count = (abs(self.units) < _MOST_UNITS).choose(abs(self.units), _MOST_UNITS)
        return repeat(count, [self.mantissa], lambda _, value: [value * factor])[0]


def rescaled(
    count: Term, units: Term, start: Sequence[Term], step: Callable[..., Sequence[Term]]
) -> list[Term]:
    """The units, and then the mantissas, that a linear `step` ends with."""

    def scaled_step(k: Term, units: Term, *state: Term) -> list[Term]:
        first, *others = step(k, *state)
        scale, change = _rescaling(sum(map(abs, others), abs(first)))
        return [units + change, *(value * scale for value in (first, *others))]

    return iterate(bounded(count, MOST_STEPS), [units, *start], scaled_step)


def _if_few(count: Term) -> Term:
    return bounded(count, _MOST_PLAIN)


def _rescaling(size: Term) -> tuple[Term, Term]:
    unit = unit_of(size)
    is_large, is_small = size > unit, size < 1
    scale = cases((is_large, 1 / unit), (is_small, unit), otherwise=1)
    return scale, cases((is_large, 1), (is_small, -1), otherwise=0)
