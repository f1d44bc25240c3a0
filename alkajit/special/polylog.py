"""The polylogarithm Li_s(z) for real s and z <= 1, or any z if s is an integer <= 0 (DLMF 25.12)."""

import math
from fractions import Fraction

from mpmath import bernfrac

from alkajit.ir import Constant, Op, Term
from alkajit.ir.constants import evaluate, mp
from . import stirling
from .euler_maclaurin import integer_power, small_integer, term_count, weights
from .integers import is_pole, parity
from .toolkit import bounded, cases, iterate, mul_add, polynomial, precision_of

_MAX_NODES = 5000
_MAX_POWERS = 64


def polylog(s: Term, z: Term) -> Term:
    if s.is_constant(1):
        return -(-z).apply(Op.LOG1P)
    if order := small_integer(s):
        return _of_integer_order(order, z)
    # At these orders it is a rational function, which an inversion changes only in sign.
    is_inverted = is_pole(s) & (s < 0) & (abs(z) > 1)
    inner = is_inverted.choose(1 / z, z)
    logarithm = abs(z).apply(Op.LOG)
    logarithm = is_inverted.choose(-logarithm, logarithm)
    is_tiny = (logarithm < 0) & (logarithm * logarithm > (1 - s) * (2 * math.pi))
    # For a positive order, the rest of the series is below its next term even where it diverges.
    is_steep = (s > 12) & ((logarithm <= 0) | (s * math.log(2) - logarithm > 40))
    value = cases(
        (s.equals(0), abs(z).equals(math.inf).choose(-1, z / (1 - z))),
        (inner.equals(1), (s > 1).choose(s.apply(Op.ZETA), math.inf)),
        (~(inner < 1) | ~s.apply(Op.IS_NUMBER), math.nan),
        (inner.equals(-math.inf), (s > 0).choose(-math.inf, 0)),
        (((s < 0) & is_tiny) | ((s > 0) & (abs(z) < 0.5)) | is_steep, _series(s, inner)),
        (s < 0, _branch_sum(s, inner, logarithm)),
        otherwise=_integral(s, z),
    )
    return is_inverted.choose(-parity(s) * value, value)


def _of_integer_order(n: int, z: Term) -> Term:
    count = precision_of(z).pick(19, 10)
    # The series in -log(1 - z) and in log(z) both have the radius 2 pi, and are used up to log(2).
    inner = (z < -1).choose(1 / z, z)
    u = -(-inner).apply(Op.LOG1P)
    central = u * polynomial(u, _central_coefficients(n, count))
    logarithm = abs(z).apply(Op.LOG)
    # DLMF 25.12.12, in the limit of an integer order.
    regular = polynomial(logarithm, [_near_one_coefficient(n, k) for k in range(max(count, n + 1))])
    singular = integer_power(logarithm, n - 1) * (1 / math.factorial(n - 1)) * (-logarithm).apply(Op.LOG)
    near_one = z.equals(1).choose(regular, regular - singular)
    coefficients = [_inversion_coefficient(n, k) for k in range(n % 2, n + 1, 2)]
    inverted = polynomial(logarithm * logarithm, coefficients)
    far = (central - logarithm * inverted) if n % 2 else (-central - inverted)
    return cases((z < -1, far), (z <= 0.5, central), otherwise=near_one)


def _central_coefficients(n: int, count: int) -> list[float]:
    """The Taylor coefficients of Li_n / u in u = -log(1 - z), from dLi_n/du = Li_(n-1) / (exp(u) - 1)."""
    bernoulli = [Fraction(*map(int, bernfrac(k))) / math.factorial(k) for k in range(count)]
    series = [Fraction(k == 0) for k in range(count)]
    for _ in range(n - 1):
        series = [
            Fraction(sum(series[j] * bernoulli[k - j] for j in range(k + 1)), k + 1) for k in range(count)
        ]
    return list(map(float, series))


def _near_one_coefficient(n: int, k: int) -> Constant:
    if k == n - 1:
        return Constant.of(math.fsum(1 / j for j in range(1, n)) / math.factorial(k))
    return evaluate(lambda: mp.zeta(n - k, prec=64) / math.factorial(k))


def _inversion_coefficient(n: int, k: int) -> Constant:
    return evaluate(lambda: 2 * (1 - mp.ldexp(2, k - n)) * mp.zeta(n - k, prec=64) / math.factorial(k))


def _series(s: Term, z: Term) -> Term:
    first_root, first_sign = abs(z).apply(Op.SQRT), (z < 0).choose(-1, 1)

    def step(k: Term, total: Term, root: Term, sign: Term) -> list[Term]:
        # By roots, since the power of z may underflow where that of k overflows.
        half = root * (k + 2).apply(Op.POW, s * -0.5)
        term = half * half
        continues = term > abs(total) * (precision_of(z).epsilon / 4)
        return [mul_add(sign, term, total), root * first_root, sign * first_sign, continues]

    return z * iterate(_MAX_POWERS, [z.lift(1), first_root, first_sign], step)[0]


def _integral(s: Term, z: Term) -> Term:
    """Li_s(z) for s > 0, by the trapezoidal rule on DLMF 25.12.11 after an integration by parts.

    That is z/(1 - z)/s! times the integral of log(1 + (1 - z) e**u)**s e**u/(1 + e**u)**2 over all u. The
    integrand is positive, and its singularities lie pi from the axis for every z, so one step size suits all.
    """
    precision = precision_of(z)
    spacing, cutoff = precision.pick((0.4375, 38.5), (0.75, 18))
    shift, is_low = (-z).apply(Op.LOG1P), s < stirling.FROM
    # s! is divided by unit**s, which keeps the exponents, and so their errors, small.
    unit = is_low.choose(1, s)
    scaled = mul_add((s * (2 * math.pi)).apply(Op.LOG), 0.5, stirling.correction(s)) - s
    log_factorial = is_low.choose((s + 1).apply(Op.LOG_ABS_GAMMA), scaled)

    def step(k: Term, total: Term) -> list[Term]:
        u = mul_add(k, spacing, -cutoff)
        at = u + shift
        t = (at > 0).choose(at, 0) + (-abs(at)).apply(Op.EXP).apply(Op.LOG1P)
        spread = 1 + (-abs(u)).apply(Op.EXP)
        exponent = mul_add(s, (t / unit).apply(Op.LOG), -log_factorial - abs(u))
        term = exponent.apply(Op.EXP) * (spacing / (spread * spread))
        return [total + term, (u < 0) | (t < s) | (term > total * (precision.epsilon / 4))]

    (total,) = iterate(_MAX_NODES, [z.lift(0)], step)
    return total * (z / (1 - z))


def _branch_sum(s: Term, z: Term, logarithm: Term) -> Term:
    """Li_s(z) for s < 0: gamma(1 - s) times the sum of (-log(z))**(s - 1) over the logarithm's branches."""
    lowest: int = precision_of(z).pick(-170, -34)
    first = (z < 0).choose(math.pi, 2 * math.pi)
    root = (-s * (-s).apply(Op.GAMMA)).apply(Op.SQRT)

    def polar(k: Term) -> tuple[Term, Term, Term]:
        """Return |w|, arg(w) and the modulus of the series' k-th term, where w = 2 pi i k - log(z)."""
        height = mul_add(k, 2 * math.pi, first)
        modulus = logarithm.apply(Op.HYPOT, height)
        half = root * modulus.apply(Op.POW, s * 0.5)
        return modulus, height.apply(Op.ATAN2, -logarithm), half * (half / modulus)

    def step(k: Term, total: Term) -> list[Term]:
        _, angle, term = polar(k)
        return [mul_add(term, (angle * (s - 1)).apply(Op.COS), total)]

    count = (term_count(s) - s).apply(Op.FLOOR)
    (head,) = iterate(bounded(count, term_count(s) - lowest), [z.lift(0)], step)
    modulus, angle, term = polar(count)
    ratio, phase = 2 * math.pi / modulus, angle * (s - 1)
    tail = phase.apply(Op.COS) * 0.5 - (angle * s).apply(Op.SIN) / (s * ratio)
    rising = (1 - s) * ratio
    for j, weight in enumerate(weights(s)):
        sine = mul_add(angle, -(2 * j + 1), phase).apply(Op.SIN)
        tail = mul_add(rising * sine, weight * (-1) ** (j + 1), tail)
        rising = rising * (ratio * ratio) * ((2 * j + 2) - s) * ((2 * j + 3) - s)
    half = root * (-logarithm).apply(Op.POW, s * 0.5)
    central = (z < 0).choose(0, half * (half / -logarithm))
    return (s < lowest).choose(math.nan, mul_add(mul_add(term, tail, head), 2, central))
