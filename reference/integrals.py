"""Cases for the incomplete gamma and beta functions, and for Ei, Si, erfi and their relatives."""

import functools

import mpmath as mp
import numpy as np
import sympy as sp

from .case import INF, NAN, Case, a, b, integers, log_uniform, n, near, uniform, x, y

TINY, HUGE = log_uniform(1e-300, 1), log_uniform(1, 1e300)
OUT_OF_RANGE = 1e4  # exp of this overflows already, and mpmath is slow for larger arguments


def around(*centers):
    """Regions of one argument, on both sides of each center."""
    return [[near(center, sign * 1e-15, sign * 0.2)] for center in centers for sign in (1, -1)]


def capped(function):
    return lambda x: function(max(-OUT_OF_RANGE, min(x, OUT_OF_RANGE)))


def precisely(function, bits=300):
    return mp.workprec(bits)(function)


def erfcinv(y):
    if not 0 < y < 2:
        return mp.nan
    if y > 0.01:
        return mp.erfinv(1 - y)
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / y), mp.sqrt(-mp.log(y)))


def erf2(x, y):
    if x + y < 0:
        return -erf2(-x, -y)
    return mp.erfc(x) - mp.erfc(y) if min(x, y) > 1 else mp.erf(y) - mp.erf(x)


def erf2inv(x, y):
    goal = mp.erf(x) + y
    if goal < 0:
        return -erf2inv(-x, -y)
    return mp.erfinv(goal) if goal < 0.5 else erfcinv(mp.erfc(x) - y)


def upper_gamma(a, x):
    """Gamma(a, x). mpmath's own is slow at small x, and fails to converge where both are large."""
    if x < 0 and not (mp.isint(a) and a > 0):
        return mp.nan
    if x > max(a + 1, 20) or (a < -60 and x > 0):
        tail = 0
        for k in range(300, 0, -1):
            tail = k * (a - k) / (x + 2 * k + 1 - a + tail)
        return x**a * mp.exp(-x) / (x + 1 - a + tail)
    with mp.workprec(400):
        a += mp.ldexp(1, -150) if a < 0.5 and abs(a - mp.nint(a)) < 2**-200 else 0  # off the poles
        return mp.gamma(a) - x**a / a * mp.hyp1f1(a, a + 1, -x, maxterms=10**6)


def lower_gamma(a, x):
    if (x < 0 and not mp.isint(a)) or (a < 0 and mp.isint(a)):
        return mp.nan
    if x > max(a + 1, 20) or a < 0:
        return mp.gamma(a) - upper_gamma(a, x)
    return x**a / a * mp.exp(-x) * mp.hyp1f1(1, a + 1, x)


def expint(order, x):
    if x < 0 and not mp.isint(order):
        return mp.nan
    with mp.workprec(200):
        return x ** (order - 1) * upper_gamma(1 - order, x)


def beta_tail(a, b, x):
    """The incomplete beta integral from 0 to x, by a series whose terms are eventually positive."""
    total = term = 1 / a
    k = 0
    while abs(term) > mp.eps * abs(total) or k < -a:
        term *= (a + b + k) * x / (a + k + 1)
        total, k = total + term, k + 1
    return x**a * (1 - x) ** b * total


@functools.cache
def gauss_nodes():
    return mp.calculus.quadrature.GaussLegendre(mp.mp).calc_nodes(5, 160)


def regularized_beta_near_mean(a, b, x):
    """I_x(a, b) where the series is too long, by quadrature over twelve deviations of the log-odds."""
    with mp.workprec(160):
        start, scale = mp.log(x / (1 - x)), mp.log(mp.beta(a, b))
        radius = mp.sqrt(1 / a + 1 / b) * (6 if start > mp.log(a / b) else -6)
        points = ((start + radius * (1 + node), weight) for node, weight in gauss_nodes())
        tail = sum(weight * mp.exp(a * s - (a + b) * mp.log1p(mp.exp(s)) - scale) for s, weight in points)
        return (radius > 0) - radius * tail


@precisely
def incomplete_beta(a, b, start, end):
    if min(a, b) <= 0 or not (0 <= start <= 1 and 0 <= end <= 1):
        if not (mp.isint(a) and a <= 0):
            return mp.betainc(a, b, start, end)
        # Both terms of mpmath's difference have a pole.
        nodes, radius = gauss_nodes(), (end - start) / 2
        points = ((start + radius * (1 + node), weight) for node, weight in nodes)
        return radius * sum(weight * t ** (a - 1) * (1 - t) ** (b - 1) for t, weight in points)
    parts, crossings = [], 0
    for sign, limit in [(-1, start), (1, end)]:
        is_past = limit > 0.5 and (1 - limit) * a < b + 100 if a > b else limit > 0.5 or limit * b > a + 100
        parts.append(sign * (-beta_tail(b, a, 1 - limit) if is_past else beta_tail(a, b, limit)))
        crossings += sign * is_past
    return sum(parts) + crossings * mp.beta(a, b)


def around_peak(low, high):
    """A sampler of a, and of an x within a few sqrt(a) of it."""

    def draw(rng, count, dtype):
        a = rng.uniform(low, high, count)
        return [a, abs(a + np.sqrt(a) * rng.uniform(-3, 3, count))]

    return draw


def around_mean(first, second):
    """A sampler of a, b, and an x within a few standard deviations of the mean."""

    def draw(rng, count, dtype):
        a, b = first(rng, count, dtype), second(rng, count, dtype)
        odds = a / b * np.exp(rng.uniform(-4, 4, count) * np.sqrt(1 / (a + 1) + 1 / (b + 1)))
        return [a, b, odds / (1 + odds)]

    return draw


def close_pair(*draws):
    """A sampler of these arguments, followed by one more that is close to the last."""

    def draw(rng, count, dtype):
        columns = [sampler(rng, count, dtype) for sampler in draws]
        return [*columns, columns[-1] * (1 - log_uniform(1e-14, 0.3)(rng, count, dtype))]

    return draw


GAMMA_REGIONS = [
    [uniform(0.5, 5), uniform(0.5, 5)],
    [uniform(-3, 3), uniform(0, 4)],
    [uniform(-30, 30), log_uniform(1e-3, 100)],
    [uniform(-2, 2), TINY],
    [log_uniform(1e-30, 1), log_uniform(1e-5, 30)],
    [near(-2, 1e-6, 0.1), log_uniform(1e-5, 30)],
    [log_uniform(10, 1e4), log_uniform(0.1, 1e3)],
    [log_uniform(-10, -1e4), uniform(0.5, 1.5)],
    [uniform(-50, 200), log_uniform(10, 1e30)],
    around_peak(1, 180),
    [uniform(-3, 3), uniform(-3, 0)],
]
BETA_REGIONS = [
    [uniform(0.5, 4), uniform(0.5, 4), uniform(0.05, 0.95)],
    [log_uniform(0.01, 100), log_uniform(0.01, 100), uniform(0, 1)],
    [log_uniform(1e-3, 30), log_uniform(1e-3, 30), TINY],
    [log_uniform(1e-20, 1), log_uniform(1e-20, 1), near(1, -1e-6, -1)],
    [log_uniform(0.1, 10), log_uniform(1e-20, 0.1), near(1, -1e-6, -1)],
    around_mean(log_uniform(5, 1e3), log_uniform(5, 1e3)),
    around_mean(log_uniform(1e-3, 20), log_uniform(100, 1e20)),
    around_mean(log_uniform(100, 1e4), log_uniform(0.5, 20)),
    [uniform(-6, 6), uniform(-6, 6), uniform(0, 1)],
    [uniform(-5, 0), uniform(1, 200), uniform(0, 1)],
]
TWO_LIMITS = [
    [uniform(0.5, 4), uniform(0.5, 4), uniform(0, 1), uniform(0, 1)],
    close_pair(log_uniform(0.01, 100), log_uniform(0.01, 100), uniform(0, 1)),
    [uniform(-9, 9), uniform(-9, 9), uniform(0.2, 0.8), uniform(0.2, 0.8)],
]
BETA_DOMAIN = "limits in [0, 1], or beyond an end whose parameter is an integer"

CASES = [
    Case(
        sp.lowergamma(a, x),
        lower_gamma,
        "x ≥ 0, or a positive integer a",
        GAMMA_REGIONS,
        edges=[
            *[(2, 0, 0), (4, INF, 6), (0, 1, INF), (-2, 1, NAN), (-0.5, 0, -INF), (300, INF, INF)],
            *[(INF, 0.5, 0), (INF, 2, INF), (3, -INF, -INF), (0.5, -1, NAN)],
        ],
        peer=lambda special, a, x: special.gammainc(a, x) * special.gamma(a),
    ),
    Case(
        sp.uppergamma(a, x),
        upper_gamma,
        "x ≥ 0, or a positive integer a",
        GAMMA_REGIONS,
        edges=[
            *[(4, 0, 6), (0.5, 0, np.sqrt(np.pi)), (0, 0, INF), (-1.5, 0, INF), (2, INF, 0), (INF, 1, INF)],
            *[(-INF, 2, 0), (-INF, 0.5, INF), (2, -INF, -INF), (0, -1, NAN)],
        ],
        peer=lambda special, a, x: special.gammaincc(a, x) * special.gamma(a),
    ),
    *(
        Case(
            function(n, x),
            exact,
            "x ≥ 0, or n > 0",
            [
                [integers(1, 9), uniform(-12, 12)],
                [integers(1, 200), log_uniform(-1e-3, -700)],
                [integers(-30, -1), log_uniform(1e-3, 50)],
            ],
            integer_args=[n],
        )
        for function, exact in [(sp.lowergamma, lower_gamma), (sp.uppergamma, upper_gamma)]
    ),
    Case(
        sp.lowergamma(sp.Rational(1, 3), x),
        lambda x: lower_gamma(mp.mpf(1) / 3, x),
        "x ≥ 0",
        [[uniform(0, 12)], [TINY], [HUGE]],
    ),
    Case(
        sp.I * sp.lowergamma(a, x),
        lambda a, x: 1j * x**a / a * mp.hyp1f1(a, a + 1, -x),
        "all x; NaN if a < 0 and x < -1345 (float32: -165)",
        [[uniform(-5, 5), uniform(-5, 5)], [uniform(-10, 20), log_uniform(-1e-2, -25)]],
        is_complex=True,
    ),
    Case(
        sp.Ei(x * sp.exp_polar(sp.I * sp.pi)),
        lambda x: mp.ei(-x) + 1j * mp.pi * (x > 0),
        "all x",
        [[uniform(-5, 5)]],
        is_complex=True,
    ),
    *(
        Case(
            sp.I * function(x),
            lambda x, exact=exact: 1j * exact(x),
            "all x",
            [[uniform(-9, 9)]],
            is_complex=True,
        )
        for function, exact in [(sp.E1, mp.e1), (sp.Ci, mp.ci), (sp.Chi, mp.chi)]
    ),
    Case(
        sp.expint(a, x),
        expint,
        "x ≥ 0, or an integer a ≤ 0",
        [
            *GAMMA_REGIONS[:7],
            [HUGE, log_uniform(1e-9, 100)],
            [uniform(-40, 0), log_uniform(0.1, 100)],
            [uniform(-600, -500), uniform(150, 700)],
        ],
        edges=[
            (3, 0, 0.5),
            (1, 0, INF),
            (-2, 0, INF),
            (2, INF, 0),
            (INF, 1, 0),
            (-INF, 1, INF),
            (2, -1, NAN),
        ],
    ),
    Case(
        sp.expint(n, x),
        expint,
        "x ≥ 0, or n ≤ 0; perhaps NaN for an overflow if n < x < -700 (float32: -88)",
        [
            [integers(1, 8), uniform(0.2, 6)],
            [integers(0, 40), log_uniform(1e-9, 700)],
            [integers(-30, 0), uniform(-40, 40)],
        ],
        integer_args=[n],
        peer=lambda special, n, x: special.expn(n.astype("int32"), x),
    ),
    Case(
        sp.expint(3, x),
        lambda x: expint(mp.mpf(3), x),
        "x ≥ 0",
        [[uniform(1.2, 6)], [TINY], [log_uniform(1, 800)]],
        edges=[(0, 0.5), (INF, 0), (-1, NAN)],
        peer=lambda special, x: special.expn(3, x),
    ),
    Case(
        sp.betainc(a, b, 0, x),
        lambda a, b, x: incomplete_beta(a, b, 0, x),
        f"{BETA_DOMAIN}; continued to a < 0, and perhaps NaN if a < -700 (float32: -70)",
        BETA_REGIONS,
        edges=[
            (2, 3, 0, 0),
            (2, 3, 1, 1 / 12),
            (2, 3, 2, 2 / 3),
            (0, 2, 0.5, INF),
            (2, -0.5, 1, INF),
            (-0.5, 2, 1, -4),
            (0.5, 0.5, 2, NAN),
            (1, 1, -INF, -INF),
        ],
        peer=lambda special, a, b, x: special.betainc(a, b, x) * special.beta(a, b),
    ),
    Case(
        sp.betainc_regularized(a, b, 0, x),
        precisely(lambda a, b, x: incomplete_beta(a, b, 0, x) / mp.beta(a, b)),
        f"{BETA_DOMAIN}; a and b not subnormal; a not a negative integer; "
        "perhaps NaN if both pass 1e28 (float32: 1e10)",
        BETA_REGIONS,
        edges=[
            *[
                (2, 3, 0, 0),
                (2, 3, 1, 1),
                (2, 3, 2, 8),
                (INF, 2, 0.5, 0),
                (2, INF, 0.5, 1),
                (0.5, 2, -1, NAN),
                (-2, 1, 0.5, NAN),
            ],
            *[(1e30, 1e30, 0.4, 0), (1e30, 1e30, 0.6, 1), (0, 2, 0.5, 1), (2, 0, 0.5, 0)],
        ],
        peer=lambda special, a, b, x: special.betainc(a, b, x),
    ),
    Case(
        sp.betainc_regularized(a, b, x, 1),
        lambda a, b, x: regularized_beta_near_mean(b, a, 1 - x),
        BETA_DOMAIN,
        [
            around_mean(log_uniform(1e3, 1e6), log_uniform(1e3, 1e6)),
            around_mean(log_uniform(1e7, 1e9), log_uniform(1e7, 1e9)),
        ],
        edges=[(2, 3, 0, 1), (2, 3, 1, 0), (2, 0, 0.5, 1)],
    ),
    Case(
        sp.betainc(a, n, 0, x),
        lambda n, a, x: sum(
            mp.binomial(n - 1, k) * (-1) ** k * x ** (a + k) / (a + k) for k in range(int(n))
        ),
        "x ≥ 0",
        [[integers(1, 6), uniform(-9, 9), uniform(0, 5)]],
        integer_args=[n],
    ),
    Case(sp.betainc(a, b, x, y), incomplete_beta, BETA_DOMAIN, TWO_LIMITS, edges=[(2, 3, 0.5, 0.5, 0)]),
    Case(
        sp.betainc_regularized(a, b, x, y),
        lambda a, b, x, y: incomplete_beta(a, b, x, y) / mp.beta(a, b),
        BETA_DOMAIN,
        TWO_LIMITS,
        edges=[(2, 3, 1, 0, -1)],
    ),
    Case(
        sp.betainc(n, b, x, y),
        incomplete_beta,
        "x, y ≤ 1",
        [
            [integers(1, 9), uniform(-5, 5), uniform(-2, 0.5), uniform(-2, 0.5)],
            [integers(-5, 5), uniform(-5, 5), uniform(-9, -2), uniform(-9, -2)],
        ],
        integer_args=[n],
    ),
    Case(
        sp.E1(x),
        capped(mp.e1),
        "x ≥ 0",
        [[uniform(0.2, 6)], [TINY], [log_uniform(1, 800)], [HUGE], [uniform(-3, 0)]],
        edges=[(0, INF), (INF, 0), (-INF, NAN)],
        peer=lambda special, x: special.exp1(x),
    ),
    Case(
        sp.Ei(x),
        capped(mp.ei),
        "all x",
        [
            [uniform(0.2, 6)],
            [uniform(-40, 40)],
            [TINY],
            [log_uniform(-1e-300, -800)],
            [log_uniform(20, 800)],
            *around(0.3725074107813666),
        ],
        edges=[(0, -INF), (INF, INF), (-INF, 0)],
        peer=lambda special, x: special.expi(x),
    ),
    *(
        Case(
            function(x),
            lambda x, offset=offset: mp.li(x) - offset * mp.li(2),
            "x ≥ 0",
            [
                [uniform(1.2, 6)],
                [uniform(-1, 1)],
                [TINY],
                [HUGE],
                [log_uniform(10, 1e12)],
                *around(zero),
                [near(1, 1e-6, 0.1)],
            ],
            edges=[(0, -offset * 1.045163780117493), (1, -INF), (INF, INF)],
        )
        for function, offset, zero in [(sp.li, 0, 1.451369234883381), (sp.Li, 1, 2)]
    ),
    Case(
        sp.Si(x),
        mp.si,
        "all x",
        [[uniform(-8, 8)], [TINY], [HUGE], [log_uniform(-3, -1e4)]],
        edges=[(0, 0), (INF, np.pi / 2), (-INF, -np.pi / 2)],
        peer=lambda special, x: special.sici(x)[0],
    ),
    Case(
        sp.Ci(x),
        mp.ci,
        "x ≥ 0",
        [
            [uniform(0.2, 6)],
            [TINY],
            [log_uniform(3, 1e30)],
            [uniform(-9, 40)],
            *around(0.6165054856207162, 3.384180422551186),
        ],
        edges=[(0, -INF), (INF, 0), (-INF, NAN)],
        peer=lambda special, x: special.sici(x)[1],
    ),
    Case(
        sp.Shi(x),
        capped(mp.shi),
        "all x",
        [[uniform(-3, 3)], [TINY], [uniform(-40, 40)], [log_uniform(20, 800)]],
        edges=[(0, 0), (INF, INF), (-INF, -INF)],
        peer=lambda special, x: special.shichi(x)[0],
    ),
    Case(
        sp.Chi(x),
        capped(mp.chi),
        "x ≥ 0",
        [[uniform(0.2, 6)], [TINY], [uniform(-9, 40)], [log_uniform(20, 800)], *around(0.5238225713898644)],
        edges=[(0, -INF), (INF, INF), (-INF, NAN)],
        peer=lambda special, x: special.shichi(x)[1],
    ),
    *(
        Case(
            function(x),
            precisely(exact),
            "all x",
            [[uniform(-3, 3)], [TINY], [log_uniform(-1, -100)], [log_uniform(100, 1e20)]],
            edges=[(0, 0), (INF, 0.5), (-INF, -0.5)],
            peer=lambda special, x, part=part: special.fresnel(x)[part],
        )
        for part, (function, exact) in enumerate([(sp.fresnels, mp.fresnels), (sp.fresnelc, mp.fresnelc)])
    ),
    Case(
        sp.erfi(x),
        mp.erfi,
        "all x",
        [[uniform(-3, 3)], [TINY], [uniform(-7, -2)], [uniform(5, 28)]],
        edges=[(0, 0), (INF, INF), (-INF, -INF)],
        peer=lambda special, x: special.erfi(x),
    ),
    Case(
        sp.erf2(x, y),
        erf2,
        "all x, y",
        [
            [uniform(-3, 3), uniform(-3, 3)],
            [TINY, TINY],
            [uniform(-27, -3), uniform(-27, -3)],
            close_pair(uniform(-3, 3)),
            close_pair(uniform(3, 26)),
        ],
        edges=[(1, 1, 0), (-INF, INF, 2), (INF, INF, 0), (INF, 0, -1), (1e30, 1e30, 0)],
        peer=lambda special, x, y: special.erf(y) - special.erf(x),
    ),
    Case(
        sp.erfinv(x),
        lambda x: mp.erfinv(x) if abs(x) < 1 else mp.nan,
        "-1 ≤ x ≤ 1",
        [[uniform(-0.95, 0.95)], [TINY], [near(-1, 1e-7, 0.1)], [uniform(1, 3)]],
        edges=[(0, 0), (1, INF), (-1, -INF), (INF, NAN)],
        peer=lambda special, x: special.erfinv(x),
    ),
    Case(
        sp.erfcinv(x),
        erfcinv,
        "0 ≤ x ≤ 2",
        [
            [uniform(0.05, 1.95)],
            [TINY],
            [log_uniform(1e-25, 0.1)],
            [near(2, -1e-6, -0.1)],
            *around(1),
            [uniform(-3, 0)],
        ],
        edges=[(0, INF), (1, 0), (2, -INF), (3, NAN)],
        peer=lambda special, x: special.erfcinv(x),
    ),
    Case(
        sp.erf2inv(x, y),
        erf2inv,
        "-1 ≤ erf(x) + y ≤ 1",
        [
            [uniform(-0.3, 0.3), uniform(-0.5, 0.5)],
            [uniform(-3, 3), uniform(-2, 2)],
            [TINY, TINY],
            [uniform(2, 9), log_uniform(-1e-30, -1)],
        ],
        edges=[(0, 1, INF), (40, 0, 40), (INF, -1, 0), (-INF, 2, INF), (1, 1, NAN)],
        peer=lambda special, x, y: special.erfinv(special.erf(x) + y),
    ),
]
