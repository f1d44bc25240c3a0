"""The integrals that arise as derivatives of special functions with respect to their parameters.

Each uses the trapezoidal rule over the real line, whose error falls exponentially with the step.
"""

import math

from alkajit.ir import Op, Term
from .elliptic import Amplitude
from .prefactors import scaled_power
from .toolkit import cases, iterate, mul_add, precision_of

_MAX_POINTS = 6000  # enough to cross all exponents of float64
_FIRST_NODE = -3.75  # of `gamma_tail`, where the weight is 1e-18


# In the elliptic integrals, i, p and k are integers.
def complete_elliptic(i: Term, p: Term, k: Term, n: Term, m: Term) -> Term:
    """The integral that `elliptic` computes, at the angle pi/2."""
    return _from_zero(i, p, k, m.lift(0), 1 - n, 1 - m)


def elliptic(i: Term, p: Term, k: Term, n: Term, angle: Term, m: Term) -> Term:
    """The integral from 0 to `angle` of s**(2 i) / (1 - n s**2)**p / (1 - m s**2)**(k/2), with s = sin(t)."""
    amplitude = _, sine, cosine = Amplitude.of(angle)
    partial = _from_zero(i, p, k, cosine * cosine, amplitude.one_minus(n), amplitude.one_minus(m))
    return amplitude.extended(_times_power(partial * sine, sine * sine, i), complete_elliptic(i, p, k, n, m))


def gamma_tail(power: Term, side: Term, a: Term, x: Term) -> Term:
    """The integral of t**(a - 1) exp(-t) log(t)**power, over t > x for side 1 and over 0 < t < x for -1.

    The substitution is t = x (1 + z) or x exp(-z), where z is exp(v - exp(-v)) times the integrand's scale.
    """
    precision, logarithm, is_upper = precision_of(x), x.apply(Op.LOG), side > 0
    spacing, scale = precision.pick(0.125, 0.25), 1 / (1 + abs(x - a) + x.apply(Op.SQRT))

    def step(count: Term, total: Term, mass: Term) -> list[Term]:
        v = mul_add(count, spacing, _FIRST_NODE)
        squeeze = (-v).apply(Op.EXP)
        z = (v - squeeze).apply(Op.EXP) * scale
        shift, growth = is_upper.choose(z.apply(Op.LOG1P), -z), is_upper.choose(z, (-z).apply(Op.EXPM1))
        jacobian = is_upper.choose(z / (1 + z), z) * (1 + squeeze)
        weight = jacobian * mul_add(a, shift, -x * growth).apply(Op.EXP)
        term = _times_power(weight, logarithm + shift, power)
        return [total + term, mass + weight, weight > mass * (precision.epsilon / 64)]

    total, _ = iterate(_MAX_POINTS, [x.lift(0)] * 2, step)
    is_empty = is_upper.choose(x, 1 / x).equals(math.inf) & (is_upper | (a > 0)) & (x >= 0)
    return is_empty.choose(0, scaled_power(x, a, -x, total * spacing))


def _from_zero(i: Term, p: Term, k: Term, cosine_squared: Term, n_factor: Term, m_factor: Term) -> Term:
    """`elliptic` divided by sin(angle)**(2 i + 1), by the substitution s**2 = sin(angle)**2/(1 + t)."""
    precision = precision_of(m_factor)
    ratio, least = precision.pick(0.6875, 0.5), n_factor.apply(Op.MIN, m_factor)

    def step(_: Term, total: Term, t: Term) -> list[Term]:
        inverse = 1 / (1 + t)
        term = _times_power(t * inverse * (t + cosine_squared).apply(Op.RSQRT), inverse, i)
        term = _times_power(term, (1 + t) / (t + n_factor), p)
        term = _times_power(term, ((t + m_factor) * inverse).apply(Op.RSQRT), k)
        continues = (t > least.apply(Op.MIN, 1)) | (term > total * (precision.epsilon / 8))
        return [total + term, t * ratio, continues & (least > 0)]

    first = n_factor.apply(Op.MAX, m_factor).apply(Op.MAX, 1) * precision.epsilon ** (-2 / 3)
    total, _ = iterate(_MAX_POINTS, [first.lift(0), first], step)
    return cases((least > 0, total * (-math.log(ratio) / 2)), (least.equals(0), math.inf), otherwise=math.nan)


def _times_power(value: Term, base: Term, count: Term) -> Term:
    if count.constant is not None:
        return math.prod([base] * int(count.constant), start=value)
    return iterate(count, [value], lambda _, product: [product * base])[0]
