"""Products and three-term recurrences of run-time length, rescaled against overflow and underflow."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from alkajit.ir import Op, Term
from alkajit.ir.terms import Operand
from .integers import is_integer
from .toolkit import bounded, cases, iterate, mul_add, precision_of

MAX_STEPS = 10**6
_MAX_UNROLLED = 12
_MAX_PLAIN = 128
_MAX_UNITS = 8  # so many span the whole range


def is_count(n: Term) -> Term:
    """Whether n is an integer from 0 to `MAX_STEPS`."""
    return (n >= 0) & (n <= MAX_STEPS) & is_integer(n)


def is_short(count: Term) -> bool:
    """Whether the count is a constant small enough to unroll."""
    return count.constant is not None and abs(float(count.constant)) <= _MAX_UNROLLED


def repeat(count: Term, state: Sequence[Term], step: Callable[..., Sequence[Term]]) -> Sequence[Term]:
    """Like `iterate`, but an invalid count means 0, and a small constant count is unrolled."""
    count = bounded(count, MAX_STEPS)
    if count.constant is None or not is_short(count):
        return iterate(count, state, step)
    for k in range(int(float(count.constant))):
        state = step(count.lift(k), *state)
    return state


def unit_of(x: Term) -> float:
    """The radix of `Scaled` in the precision of x: about the cube root of the largest float."""
    return float(2 ** precision_of(x).pick(340, 42))


class Scaled(NamedTuple):
    """An extended-range float, mantissa * unit**units. Operations rescale |mantissa| towards [1, unit]."""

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
        """Multiply by factor(0) ... factor(count - 1), which may have any magnitude."""
        unit = unit_of(count)

        def step(k: Term, mantissa: Term, units: Term) -> list[Term]:
            value = factor(k)
            is_large, is_small = abs(value) > unit, abs(value) < 1 / unit
            mantissa *= value * cases((is_large, unit**-2), (is_small, unit**2), otherwise=1)
            scale, change = _rescaling(abs(mantissa))
            return [mantissa * scale, units + change + cases((is_large, 2), (is_small, -2), otherwise=0)]

        (plain,) = repeat(bounded(count, _MAX_PLAIN), [self.mantissa], lambda k, value: [value * factor(k)])
        return self._either(count, plain, Scaled(*iterate(bounded(count, MAX_STEPS), self, step)))

    def recur(self, count: Term, other: Operand, step: Callable[..., Sequence[Term]]) -> "Scaled":
        """Run a three-term recurrence from (self, other). A step may grow values by at most the radix."""
        start = [self.mantissa, count.lift(other)]
        units, value, _ = rescaled(count, self.units, start, step)
        return self._either(count, repeat(bounded(count, _MAX_PLAIN), start, step)[0], Scaled(value, units))

    def _either(self, count: Term, plain: Term, scaled: "Scaled") -> "Scaled":
        """Select the unscaled result `plain` where it is safely in range, since `scaled` is twice as slow."""
        unit = unit_of(count)
        suffices = (count <= _MAX_PLAIN) & (abs(plain) < unit) & (abs(plain) > 1 / unit)
        return Scaled(*map(suffices.choose, (plain, self.units), scaled))

    @property
    def value(self) -> Term:
        unit = unit_of(self.units)
        factor = (self.units < 0).choose(1 / unit, unit)
        count = (abs(self.units) < _MAX_UNITS).choose(abs(self.units), _MAX_UNITS)
        return repeat(count, [self.mantissa], lambda _, value: [value * factor])[0]


def rescaled(
    count: Term, units: Term, start: Sequence[Term], step: Callable[..., Sequence[Term]]
) -> list[Term]:
    """Iterate a linear recurrence, rescaling its state at each step. Return the exponent, then the state."""

    def scaled_step(k: Term, units: Term, *state: Term) -> list[Term]:
        first, *others = step(k, *state)
        scale, change = _rescaling(sum(map(abs, others), abs(first)))
        return [units + change, *(value * scale for value in (first, *others))]

    return iterate(bounded(count, MAX_STEPS), [units, *start], scaled_step)


def _rescaling(size: Term) -> tuple[Term, Term]:
    unit = unit_of(size)
    is_large, is_small = size > unit, size < 1
    scale = cases((is_large, 1 / unit), (is_small, unit), otherwise=1)
    return scale, cases((is_large, 1), (is_small, -1), otherwise=0)
