"""Double-word arithmetic for the passes: the steps of `special.double_word`, fenced against regrouping."""

import math
from collections.abc import Callable
from typing import NamedTuple

from alkajit.ir import Op, Term
from alkajit.special.double_word import division_remainder, product_error


def fenced(x: Term) -> Term:
    """Put x behind a FENCE, so that reassociation does not look into it."""
    return x if x.node.op in (Op.FENCE, Op.INPUT) else x.apply(Op.FENCE)


def finite_or_zero(error: Term) -> Term:
    """An error term, or 0 if it is not finite: an infinite value is right without one."""
    return abs(error).below(math.inf).choose(error, 0)


def _plus(a: Term, b: Term) -> Term:
    return a if b.is_constant(0) else b if a.is_constant(0) else a + b


def _times(value: Term, error: Term) -> Term:
    return error if error.is_constant(0) else value * error


class DoubleWord(NamedTuple):
    """A double word `high + low`: the plainly rounded result, and its error to first order."""

    high: Term
    low: Term

    @classmethod
    def of(cls, x: Term) -> "DoubleWord":
        if x.constant is None or not x.constant.is_finite:
            return cls(fenced(x), x.lift(0))
        return cls(high := x.lift(float(x.constant)), x - high)

    @property
    def negated(self) -> "DoubleWord":
        return DoubleWord(-self.high, -self.low)

    @property
    def normalized(self) -> "DoubleWord":
        """The same value, with the nearest float64 as `high`."""
        if self.low.is_constant(0):
            return self
        return DoubleWord.of(self.high).plus(DoubleWord.of(finite_or_zero(self.low)))

    def plus(self, other: "DoubleWord") -> "DoubleWord":
        high, low = DoubleWord.of(self.high + other.high)
        rounding = _plus(low, self.high.apply(Op.SUM_ERROR, other.high))
        return DoubleWord(high, _plus(rounding, _plus(self.low, other.low)))

    def times(self, other: "DoubleWord") -> "DoubleWord":
        high = DoubleWord.of(self.high * other.high).high
        propagated = _plus(_times(self.high, other.low), _times(other.high, self.low))
        return DoubleWord(high, _plus(product_error(self.high, other.high, high), propagated))

    def over(self, other: "DoubleWord") -> "DoubleWord":
        high = DoubleWord.of(self.high / other.high).high
        remainder = _plus(division_remainder(self.high, other.high, high), self.low)
        return DoubleWord(high, _plus(remainder, _times(-high, other.low)) / other.high)

    def where(self, condition: Term, otherwise: "DoubleWord") -> "DoubleWord":
        return DoubleWord(*map(condition.choose, self, otherwise))


# By operation, its value from those of its operands.
ARITHMETIC: dict[Op, Callable[..., DoubleWord]] = {
    Op.FENCE: lambda a: a,
    Op.NEG: lambda a: a.negated,
    Op.ADD: DoubleWord.plus,
    Op.MUL: DoubleWord.times,
    Op.DIV: DoubleWord.over,
}
