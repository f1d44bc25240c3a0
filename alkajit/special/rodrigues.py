"""The recurrence that Rodrigues' formula gives for Jacobi and Laguerre polynomials (DLMF 18.5(ii)).

The parameters fall by 1 as the degree rises by 1. Unlike the recurrence in the degree alone, it is stable at
the ends and never divides by 0. It loses digits only past an end whose parameter is below -1.
"""

import math
from dataclasses import dataclass

from alkajit.ir import Term
from .double_word import over, two_product, two_sum
from .recurrences import Scaled, rescaled
from .toolkit import mul_add, precision_of

_LONG = 500  # over more steps, the roundings of the coefficients add up
_MAX_LOST = 8  # up to this many times the result, the error's own roundings do not count


@dataclass(frozen=True)
class Compensated:
    """A float with its accumulated rounding error. The error costs nothing if only `rounded` is used."""

    rounded: Term
    error: Term

    @classmethod
    def of(cls, x: Term) -> "Compensated":
        return cls(x, x.lift(0))

    def __add__(self, other: "Compensated | Term | float") -> "Compensated":
        if isinstance(other, Compensated):
            total = self + other.rounded
            return Compensated(total.rounded, total.error + other.error)
        rounded, error = two_sum(self.rounded, other)
        return Compensated(rounded, error + self.error)

    def __mul__(self, other: "Compensated | Term | float") -> "Compensated":
        if isinstance(other, Compensated):
            product = self * other.rounded
            return Compensated(product.rounded, mul_add(self.value, other.error, product.error))
        rounded, error = two_product(self.rounded, other)
        return Compensated(rounded, mul_add(self.error, other, error))

    def __neg__(self) -> "Compensated":
        return Compensated(-self.rounded, -self.error)

    def __truediv__(self, other: Term) -> "Compensated":
        return Compensated(*over((self.rounded, self.error), other))

    @property
    def value(self) -> Term:
        return self.rounded + self.error

    def where(self, condition: Term, other: "Compensated") -> "Compensated":
        rounded = condition.choose(self.rounded, other.rounded)
        return Compensated(rounded, condition.choose(self.error, other.error))


Linear = tuple[Compensated, Compensated | None]  # a constant, and a slope if there is one


def solve(start: Scaled, n: Term, first: Linear, second: Linear, is_unstable: Term) -> Scaled:
    """Solve (k + 1) p[k + 1] = first(n - 1 - k) p[k] + second(n - 1 - k) p[k - 1] for p[n], from p[0].

    An unstable or long recurrence uses compensated arithmetic, and gives NaN if even that is not enough.
    """

    def plain_step(k: Term, p: Term, q: Term) -> list[Term]:
        # Adding each constant to its multiple of the slope would round the same way at every step.
        total = second[0].rounded * q
        total = mul_add((n - 1 - k) * second[1].rounded, q, total) if second[1] else total
        total = mul_add(first[0].rounded, p, total)
        total = mul_add((n - 1 - k) * first[1].rounded, p, total) if first[1] else total
        return [total / (k + 1), p]

    def compensated_step(k: Term, p: Term, p_error: Term, q: Term, q_error: Term) -> list[Term]:
        a, b = (slope * (n - 1 - k) + constant if slope else constant for constant, slope in (first, second))
        p_next = (a * Compensated(p, p_error) + b * Compensated(q, q_error)) / (k + 1)
        return [p_next.rounded, p_next.error, p, p_error]

    initial = [start.mantissa, *[n.lift(0)] * 3]
    units, rounded, error, previous, _ = rescaled(n, start.units, initial, compensated_step)
    # Near a zero, errors are measured against the derivative, which is proportional to p[n - 1].
    size = mul_add(abs(previous), 128 * precision_of(n).epsilon, abs(rounded + error))
    compensated = (abs(error) <= _MAX_LOST * size).choose(rounded + error, math.nan)
    compensates = is_unstable | (n > _LONG)
    return Scaled(*map(compensates.choose, (compensated, units), start.recur(n, 0, plain_step)))
