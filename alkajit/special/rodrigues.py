"""The recurrence that Rodrigues' formula gives for Jacobi's and Laguerre's polynomials (DLMF 18.5(ii)).

The parameters fall by 1 as the degree rises by 1. Unlike the recurrence in the degree alone, it is stable at
the ends and never divides by 0. It loses digits only past an end whose parameter is below -1.
"""

import math
from dataclasses import dataclass

from alkajit.ir import Op, Term
from .double_word import two_product, two_sum
from .recurrences import Scaled, rescaled
from .toolkit import mul_add, precision_of

_LONG = 500  # over more steps, the roundings of the coefficients add up
_MOST_LOST = 8  # up to this many times the result, the error's own roundings do not count


@dataclass(frozen=True)
class Tracked:
    """What plain arithmetic gives, and what that lacks. Where only `rounded` is used, the rest is free."""

    rounded: Term
    error: Term

    @classmethod
    def of(cls, x: Term) -> "Tracked":
        return cls(x, x.lift(0))

    def __add__(self, other: "Tracked | Term | float") -> "Tracked":
        if isinstance(other, Tracked):
            total = self + other.rounded
            return Tracked(total.rounded, total.error + other.error)
        rounded, error = two_sum(self.rounded, other)
        return Tracked(rounded, error + self.error)

    def __mul__(self, other: "Tracked | Term | float") -> "Tracked":
        if isinstance(other, Tracked):
            product = self * other.rounded
            return Tracked(product.rounded, mul_add(self.value, other.error, product.error))
        rounded, error = two_product(self.rounded, other)
        return Tracked(rounded, mul_add(self.error, other, error))

    def __neg__(self) -> "Tracked":
        return Tracked(-self.rounded, -self.error)

    def __truediv__(self, other: Term) -> "Tracked":
        rounded = self.rounded / other
        return Tracked(rounded, ((-rounded).apply(Op.FMA, other, self.rounded) + self.error) / other)

    @property
    def value(self) -> Term:
        return self.rounded + self.error

    def where(self, condition: Term, other: "Tracked") -> "Tracked":
        return Tracked(
            condition.choose(self.rounded, other.rounded), condition.choose(self.error, other.error)
        )


Linear = tuple[Tracked, Tracked | None]  # a constant, and a slope if there is one


def solve(start: Scaled, n: Term, first: Linear, second: Linear, is_unstable: Term) -> Scaled:
    """p[n], where (k + 1) p[k + 1] = first(n - 1 - k) p[k] + second(n - 1 - k) p[k - 1].

    Where it is unstable or long, the errors are carried along. The value is NaN if even that is not enough.
    """

    def plain_step(k: Term, p: Term, q: Term) -> list[Term]:
        # Adding each constant to its multiple of the slope would round the same way at every step.
        total = second[0].rounded * q
        total = mul_add((n - 1 - k) * second[1].rounded, q, total) if second[1] else total
        total = mul_add(first[0].rounded, p, total)
        total = mul_add((n - 1 - k) * first[1].rounded, p, total) if first[1] else total
        return [total / (k + 1), p]

    def tracked_step(k: Term, p: Term, p_error: Term, q: Term, q_error: Term) -> list[Term]:
        a, b = (slope * (n - 1 - k) + constant if slope else constant for constant, slope in (first, second))
        following = (a * Tracked(p, p_error) + b * Tracked(q, q_error)) / (k + 1)
        return [following.rounded, following.error, p, p_error]

    units, rounded, error, before, _ = rescaled(
        n, start.units, [start.mantissa, *[n.lift(0)] * 3], tracked_step
    )
    # Beside a zero the slope is the measure, and p[n - 1] is in proportion to it.
    size = mul_add(abs(before), 128 * precision_of(n).epsilon, abs(rounded + error))
    tracked = (abs(error) <= _MOST_LOST * size).choose(rounded + error, math.nan)
    return Scaled(*map((is_unstable | (n > _LONG)).choose, (tracked, units), start.recur(n, 0, plain_step)))
