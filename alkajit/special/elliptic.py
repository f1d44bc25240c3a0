"""Legendre's elliptic integrals with parameter m = k**2 (DLMF 19), in forms free of cancellation."""

import math
from typing import NamedTuple

from alkajit.ir import Op, Term
from . import carlson
from .toolkit import cases, fitted, iterate, mul_add, precision_of

_MAX_AGM_STEPS = 16  # each halves the exponent of the ratio, and then doubles the digits


def complete_first(m: Term) -> Term:
    """K(m) for m <= 1, as P(x) - log(x) Q(x) with fitted polynomials in x = 1 - m."""
    x, logarithm, factor = _complement(m)
    value = mul_add(logarithm, fitted("elliptic.first_logarithmic", x), fitted("elliptic.first_plain", x))
    return m.equals(-math.inf).choose(0, value * factor)


def complete_second(m: Term) -> Term:
    """E(m) for m <= 1, as P(x) - x log(x) Q(x) with fitted polynomials in x = 1 - m."""
    x, logarithm, factor = _complement(m)
    x_log = logarithm * x
    value = mul_add(x_log, fitted("elliptic.second_logarithmic", x), fitted("elliptic.second_plain", x))
    return cases(
        (m.equals(1), 1),
        (m.equals(-math.inf), math.inf),
        (m < 0, value * ((1 - m) * factor)),
        otherwise=value,
    )


def _complement(m: Term) -> tuple[Term, Term, Term]:
    """1 - m, -log(1 - m) and a prefactor of K, after mapping a negative m to m/(m - 1) (DLMF 19.7.5)."""
    x = 1 - m
    factor = (m < 0).choose(x.apply(Op.RSQRT), 1)
    return (m < 0).choose(factor * factor, x), abs(x.apply(Op.LOG)), factor


def complete_third(n: Term, m: Term) -> Term:
    """Pi(n, m) for n, m <= 1, by the arithmetic-geometric mean.

    It is the integral over x > 0 of (low p**2 + high x**2)/(x**2 + p**2)/sqrt((x**2 + a**2)(x**2 + b**2)).
    The substitution (x - a b/x)/2 keeps that form, and replaces a and b by their two means.
    """
    tolerance = math.sqrt(precision_of(m).epsilon)

    def step(_: Term, a: Term, b: Term, p: Term, low: Term, high: Term) -> list[Term]:
        image = a * b / p
        inverse = 1 / (p + image)
        weights = mul_add(low, p * inverse, high * (image * inverse)), (low + high) * 0.5
        means = (a + b) * 0.5, (a * b).apply(Op.SQRT), (p + image) * 0.5
        return [*means, *weights, abs(a - b) > a * tolerance]

    one = m.lift(1)
    start = [one, (1 - m).apply(Op.SQRT), (1 - n).apply(Op.SQRT), 1 / (1 - n), one]
    mean, _, p, low, high = iterate(_MAX_AGM_STEPS, start, step)
    is_real = (n <= 1) & (m <= 1)
    return cases(
        (is_real & (n.equals(1) | m.equals(1)), math.inf),
        (is_real & n.apply(Op.MIN, m).equals(-math.inf), 0),
        otherwise=mul_add(low, p, high * mean) / (mean + p) / mean * (math.pi / 2),
    )


class Amplitude(NamedTuple):
    """An angle as a multiple of pi, and the sine and cosine of a remainder in [-pi/2, pi/2]."""

    half_turns: Term
    sine: Term
    cosine: Term

    @classmethod
    def of(cls, angle: Term) -> "Amplitude":
        sine, cosine = angle.apply(Op.SIN), angle.apply(Op.COS)
        sine = (cosine < 0).choose(-sine, sine)
        # The sine says on which side of the integer the quotient lies, however that is rounded.
        half_turns = mul_add(angle, 1 / math.pi, (sine < 0).choose(0.75, 0.25)).apply(Op.FLOOR)
        is_infinite = abs(angle).equals(math.inf)
        return cls(half_turns, is_infinite.choose(0, sine), is_infinite.choose(1, abs(cosine)))

    def one_minus(self, m: Term) -> Term:
        """1 - m sine**2."""
        return mul_add((1 - m) * self.sine, self.sine, self.cosine * self.cosine)

    def extended(self, partial: Term, complete: Term) -> Term:
        """Extend an integral over the reduced angle to the whole angle, by adding complete integrals."""
        return self.half_turns.equals(0).choose(partial, mul_add(self.half_turns, 2 * complete, partial))


def first(angle: Term, m: Term) -> Term:
    """F(angle | m), by Carlson's R_F (DLMF 19.25.5)."""
    amplitude = _, sine, cosine = Amplitude.of(angle)
    partial = sine * carlson.rf(cosine * cosine, amplitude.one_minus(m), m.lift(1))
    return amplitude.extended(m.equals(-math.inf).choose(sine * 0, partial), m.apply(Op.ELLIPTIC_K))


def second(angle: Term, m: Term) -> Term:
    """E(angle | m), by Carlson's R_F and R_D: DLMF 19.25.9 to 19.25.11 for m <= 0, m <= 1 and m > 1."""
    amplitude = _, sine, cosine = Amplitude.of(angle)
    square, radicand = cosine * cosine, amplitude.one_minus(m)
    is_low, is_high = m <= 0, m > 1
    last = cases((is_low, 1), (is_high, square), otherwise=radicand)
    rf, rd = carlson.rf_and_rd(is_high.choose(radicand, square), is_low.choose(radicand, 1), last)
    root, excess = radicand.apply(Op.SQRT), is_low.choose(-m, abs(1 - m)) * sine * sine * rd
    ratio = is_high.choose(root, cosine) / is_high.choose(cosine, root)
    partial = cases(
        (is_low, rf + excess),
        (is_high, ratio + excess),
        otherwise=mul_add(m, ratio + excess, (1 - m) * rf),
    )
    value = amplitude.extended(sine * partial, m.apply(Op.ELLIPTIC_E))
    return m.equals(-math.inf).choose(angle.equals(0).choose(angle, angle * math.inf), value)


def third(n: Term, angle: Term, m: Term) -> Term:
    """Pi(n; angle | m) by Carlson's R_J (DLMF 19.25.14). For n < -1, DLMF 19.21.12 avoids cancellation."""
    amplitude = _, sine, cosine = Amplitude.of(angle)
    square, radicand, p = cosine * cosine, amplitude.one_minus(m), amplitude.one_minus(n)
    x, y = (m > 1).choose(radicand, square), (m > 1).choose(square, radicand)
    top = (m > 1).choose(m, 1)
    ratio = top / (top - n)
    gap = ratio * abs(1 - m) * sine * sine
    q, is_exchanged = x + gap, n < -1
    pole, factor = is_exchanged.choose(q, p), is_exchanged.choose(gap, n * sine * sine)
    rf, rj = carlson.rf_and_rj(x, y, m.lift(1), pole, factor)
    rc = (x / y).apply(Op.SQRT) * (p * (q / y)).apply(Op.CARLSON_RC)
    is_infinite = n.apply(Op.MIN, m).equals(-math.inf)
    partial = cases(
        (is_infinite & (amplitude.one_minus(n.apply(Op.MAX, m).apply(Op.MAX, 0)) > 0), 0),
        (is_exchanged, mul_add(ratio, rf, n / (n - top) * (rc + rj))),
        otherwise=rf + rj,
    )
    return amplitude.extended(sine * partial, n.apply(Op.ELLIPTIC_PI, m))
