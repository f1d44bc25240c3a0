"""Cases for the gamma and zeta functions."""

import math

import mpmath as mp
import sympy as sp

from .case import INF, NAN, Case, integers, log_uniform, m, n, near, uniform, x, y, z
from .gamma_oracles import (
    binomial,
    digamma,
    eta,
    gammas,
    harmonic,
    hurwitz,
    polygamma,
    polylog,
    with_exact_sums,
)


def by_precision(double, single):
    return lambda rng, count, dtype: (double if dtype == "float64" else single)(rng, count, dtype)


def near_poles(most):
    def draw(rng, count, dtype):
        offsets = by_precision(log_uniform(1e-12, 0.1), log_uniform(1e-4, 0.1))(rng, count, dtype)
        return integers(-most, 0)(rng, count, dtype) + offsets * rng.choice([-1, 1], count)

    return draw


def fractional(low, high):
    """A sampler that never gives an integer, even in float32."""
    return lambda *where: integers(low, high)(*where) + uniform(0.05, 0.95)(*where)


def odd(low, high):
    return lambda *where: 2 * integers(low // 2, high // 2)(*where) + 1


TINY, HUGE, USUAL = log_uniform(1e-300, 1), log_uniform(1, 1e300), uniform(0.2, 6)
LINE = [
    [USUAL],
    [TINY],
    [log_uniform(-1e-300, -1)],
    [uniform(-30, 30)],
    [fractional(-190, 190)],
    [near_poles(30)],
]
ZEROS = [[near(center, side * 1e-15, side * 0.1)] for center in (1, 2) for side in (1, -1)]
PLANE = [
    [uniform(-30, 30)] * 2,
    [fractional(-700, 700)] * 2,
    [uniform(0, 200)] * 2,
    [HUGE, uniform(-3, 3)],
    [log_uniform(10, 1e6), uniform(-40, 40)],
    [uniform(-3, 3), log_uniform(10, 1e15)],
    [TINY, uniform(-30, 300)],
    [TINY, HUGE],
    [uniform(-30, 300), TINY],
    [log_uniform(-1e-300, -1), TINY],
    [near_poles(60), integers(-60, 60)],
    [near_poles(20)] * 2,
]
INTEGER_PLANE = [[integers(-70, 70)] * 2, [integers(-1000, 1000)] * 2]
RIGHT = [[uniform(1.2, 6)], [TINY], [HUGE], [uniform(0, 40)], [fractional(-60, 0)], [near_poles(9)]]
ORDERS = [
    [uniform(-30, 30)],
    [TINY],
    [log_uniform(-1e-300, -1)],
    [fractional(-280, 0)],
    [log_uniform(7, 1e3)],
    *([by_precision(near(1, side * 1e-15, side), near(1, side * 1e-6, side))] for side in (1, -1)),
]
DISC = [
    [uniform(-0.8, 0.8)],
    [uniform(-3, 1)],
    [TINY],
    [log_uniform(-1e-300, -1e300)],
    [near(1, -1e-7, -0.5)],
]
SIGNED_POLES = "real; NaN at a pole where the sign changes"


def unevaluated(function, *args):
    return sp.Function.__new__(function, *args, evaluate=False)


def of_two(expr, exact, regions, edges, peer=None):
    """A real and an integer case. The latter takes no derivatives, as nearby values may be poles."""
    return [
        Case(expr, exact, SIGNED_POLES, [regions, *PLANE], edges, peer),
        Case(
            expr.func(n, m),
            exact,
            "integers of either sign",
            [[integers(1, 30), integers(1, 12)], *INTEGER_PLANE],
            peer=peer,
            integer_args=[n, m],
        ),
    ]


CASES = [
    Case(
        sp.gamma(x),
        mp.gamma,
        SIGNED_POLES,
        LINE,
        edges=[(0, INF), (-0.0, -INF), (-1, NAN), (-40, NAN), (200, INF), (INF, INF), (-INF, NAN)],
        peer=lambda special, x: special.gamma(x),
    ),
    Case(
        sp.factorial(x),
        lambda x: gammas([x + 1], []),
        SIGNED_POLES,
        [*LINE[:5], [integers(0, 170)]],
        edges=[(0, 1), (-2, NAN), (INF, INF)],
        peer=lambda special, x: special.gamma(x + 1),
    ),
    Case(
        sp.loggamma(x),
        mp.loggamma,
        "x ≥ 0, and the poles",
        [[USUAL], *RIGHT[1:5], *ZEROS],
        edges=[(0, INF), (1, 0), (2, 0), (-3, INF), (-30, INF), (INF, INF), (-INF, NAN)],
        peer=lambda special, x: special.gammaln(x),
    ),
    Case(
        unevaluated(sp.digamma, x),
        digamma,
        SIGNED_POLES,
        [*LINE, [HUGE], [near(1.4616321449683623, 1e-15, 0.1)]],
        edges=[(0, -INF), (-2, NAN), (INF, INF), (-INF, NAN)],
        peer=lambda special, x: special.digamma(x),
    ),
    Case(
        unevaluated(sp.trigamma, x),
        lambda x: polygamma(1, x),
        "real",
        RIGHT,
        edges=[(0, INF), (-2, INF), (INF, 0), (-INF, NAN)],
        peer=lambda special, x: special.polygamma(1, x),
    ),
    Case(
        sp.polygamma(2, x),
        lambda x: polygamma(2, x),
        SIGNED_POLES,
        RIGHT,
        edges=[(0, -INF), (-2, NAN), (INF, 0), (-1e6 - 0.5, float(mp.polygamma(2, 1e6 + 1.5)))],
        peer=lambda special, x: special.polygamma(2, x),
    ),
    Case(
        sp.polygamma(n, x),
        polygamma,
        "integer n ≥ -1; x ≥ 0 if n = -1",
        [
            [integers(1, 6), USUAL],
            *([integers(0, 12), *region] for region in RIGHT[1:]),
            [integers(13, 400), log_uniform(1, 3000)],
        ],
        edges=[(0.5, 1, NAN), (-2, 1, NAN), (-1, 1, -math.log(2 * math.pi) / 2), (3, -1, INF), (3, INF, 0)],
        peer=lambda special, n, x: special.polygamma(n, x),
        integer_args=[n],
    ),
    Case(
        sp.multigamma(x, 3),
        lambda x: mp.pi**1.5 * mp.fprod(mp.gamma(x - k / 2) for k in range(3)),
        SIGNED_POLES,
        [[uniform(1.2, 6)], [uniform(-9, 80)]],
        edges=[(-1, NAN), (INF, INF)],
    ),
    Case(
        unevaluated(sp.multigamma, x, n),
        lambda n, x: mp.fprod(mp.pi ** (k / 2) * mp.gamma(x - k / 2) for k in range(int(n))),
        "integer n from 1 to 1000",
        [[integers(1, 6), uniform(3, 9)], [integers(1, 9), uniform(-5, 20)]],
        edges=[(0, 2, NAN), (1.5, 2, NAN), (1001, 600, NAN)],
        integer_args=[n],
    ),
    *of_two(
        sp.beta(x, y),
        with_exact_sums(lambda x, y: gammas([x, y], [x + y]) if x * y or min(x, y) < 0 else mp.inf),
        [uniform(0.5, 5)] * 2,
        [
            (0, 1, INF),
            (-3, 2, 1 / 6),
            (-3, 4, NAN),
            (-1.5, 0.5, 0),
            (INF, 2, 0),
            (INF, INF, 0),
            (-0.5, INF, -INF),
            (3e38, 3e38, 0),
            (-INF, 0.5, NAN),
        ],
        lambda special, x, y: special.beta(x, y),
    ),
    *of_two(
        sp.binomial(x, y),
        binomial,
        [uniform(4, 8), uniform(0.5, 3)],
        [
            (-1, 0.5, NAN),
            (-1, -1, 0),
            (0.5, 2.5, 0),
            (INF, 2, INF),
            (INF, 0.5, INF),
            (INF, 0, 1),
            (INF, -0.5, 0),
            (-INF, 3, -INF),
            (2.5, INF, 0),
            (2, -INF, 0),
        ],
        lambda special, x, y: special.binom(x, y),
    ),
    *of_two(
        sp.rf(x, y),
        with_exact_sums(lambda x, y: gammas([x + y], [x])),
        [uniform(0.5, 5)] * 2,
        [
            (-3, 0.5, 0),
            (0, 0, 1),
            (0.5, -1.5, NAN),
            (INF, 0.5, INF),
            (INF, -0.5, 0),
            (INF, 0, 1),
            (-INF, 3, -INF),
            (2, INF, INF),
            (-0.5, INF, -INF),
            (2, -INF, NAN),
        ],
        lambda special, x, y: special.poch(x, y),
    ),
    *of_two(
        sp.ff(x, y),
        with_exact_sums(lambda x, y: gammas([x + 1], [x - y + 1])),
        [uniform(4, 8), uniform(0.5, 3)],
        [(-3, 0.5, NAN), (0.5, 2.5, 0), (INF, 0.5, INF), (INF, -0.5, 0), (-INF, 2, INF), (2, -INF, 0)],
    ),
    Case(
        sp.catalan(x),
        lambda x: 4**x * gammas([x + 0.5], [0.5, x + 2]),
        SIGNED_POLES,
        [*LINE, [fractional(-600, 600)], [integers(0, 40)]],
        edges=[(-1, -0.5), (-2, 0), (-0.5, NAN), (-1.5, NAN), (INF, INF)],
    ),
    Case(
        sp.factorial2(n),
        mp.fac2,
        "integer n ≥ 0, and odd n < 0",
        [[integers(1, 12)], [integers(0, 320)], [odd(-320, -1)]],
        edges=[(0, 1), (-1, 1), (-2, NAN), (2.5, NAN), (1e9, INF), (INF, INF), (-INF, NAN)],
        peer=lambda special, n: special.factorial2(n.astype(int)),
        integer_args=[n],
    ),
    Case(
        sp.harmonic(x),
        lambda x: digamma(x + 1) + mp.euler if abs(x) > 1e-18 else x * mp.zeta(2),
        SIGNED_POLES,
        [*LINE, [HUGE]],
        edges=[(0, 0), (-2, NAN), (INF, INF)],
    ),
    Case(
        sp.harmonic(x, 2),
        lambda x: harmonic(x, mp.mpf(2)),
        "real",
        [*RIGHT, [log_uniform(-1e-300, -1)]],
        edges=[(0, 0), (-1, -INF), (INF, math.pi**2 / 6)],
    ),
    Case(
        sp.harmonic(x, y),
        harmonic,
        "x ≥ -1, or any x if y is an integer; y ≥ -250 (-60 in float32)",
        [
            [USUAL, uniform(0.2, 6)],
            [log_uniform(1e-30, 1e30), uniform(-6, 9)],
            [uniform(-1, 60), uniform(-40, 40)],
            [log_uniform(1e-3, 1e3), near(1, 1e-6, 0.1)],
        ],
        edges=[
            (3, 1, 11 / 6),
            (3, 0, 3),
            (3, -2, 14),
            (-2.5, -1, 1.875),
            (-2, -33, 1),
            (-2.5, 0.5, NAN),
            (INF, 0.5, INF),
            (INF, -2, INF),
            (2, INF, 1),
        ],
    ),
    Case(
        sp.zeta(x),
        mp.zeta,
        "real",
        [[uniform(1.2, 6)], *ORDERS],
        edges=[(1, INF), (0, -0.5), (-2, 0), (-1000, 0), (-1001, -INF), (INF, 1), (-INF, NAN)],
        peer=lambda special, x: (
            special.zeta(x) if special.__name__ == "scipy.special" else special.zeta(x, 1)
        ),
    ),
    Case(
        sp.zeta(3, x),
        lambda x: hurwitz(mp.mpf(3), x),
        SIGNED_POLES,
        RIGHT,
        edges=[(0, INF), (-1, NAN), (INF, 0)],
        peer=lambda special, x: special.zeta(3, x),
    ),
    Case(
        sp.zeta(x, y),
        hurwitz,
        "y ≥ 0, or any y if x is an integer; x ≥ -250 (-60 in float32)",
        [
            [uniform(1.2, 6), USUAL],
            [uniform(-3, 3), log_uniform(1e-300, 1e300)],
            [uniform(-12, 12), uniform(0, 25)],
            [uniform(-58, 60), log_uniform(0.01, 100)],
            [log_uniform(10, 500), log_uniform(0.3, 30)],
            [near_poles(3), uniform(0, 9)],
        ],
        edges=[
            (1, 2, INF),
            (0, -3, 3.5),
            (-1, 0, -1 / 12),
            (2.5, -0.5, NAN),
            (2, INF, 0),
            (0.5, INF, -INF),
            (INF, 1, 1),
            (INF, 2, 0),
            (-300.5, 0.3, NAN),
        ],
        peer=lambda special, x, y: special.zeta(x, y),
    ),
    Case(
        sp.zeta(n, x),
        hurwitz,
        "integer n ≥ -250 (-60 in float32)",
        [[integers(2, 9), fractional(-30, 30)], [integers(-20, 0), uniform(-40, 40)]],
        integer_args=[n],
    ),
    Case(
        sp.dirichlet_eta(x),
        mp.altzeta,
        "real",
        [[USUAL], *ORDERS],
        edges=[(1, math.log(2)), (0, 0.5), (-2000, 0), (INF, 1), (-INF, NAN)],
    ),
    Case(
        sp.dirichlet_eta(x, y),
        eta,
        "y ≥ 0, or any y if x is an integer; x ≥ -250 (-60 in float32)",
        [[USUAL, USUAL], [uniform(-4, 4), log_uniform(1e-30, 1e30)], [uniform(-20, 30), uniform(0, 60)]],
        edges=[
            (1, 1, math.log(2)),
            (1, -0.5, -2 - math.pi / 2),
            (-1, -3, -1.75),
            (0, 5, 0.5),
            (-249, 300, INF),
            (2, 0, INF),
            (2, INF, 0),
            (0.5, -0.5, NAN),
        ],
    ),
    *(
        Case(
            sp.polylog(order, z),
            lambda z, order=order: polylog(mp.mpf(order), z),
            "z ≤ 1",
            DISC,
            edges=[(0, 0), (1, float(mp.zeta(order))), (2, NAN), (-INF, -INF)],
            peer=(lambda special, z: special.spence(1 - z)) if order == 2 else None,
        )
        for order in (2, 3)
    ),
    Case(
        sp.polylog(n, z),
        polylog,
        "z ≤ 1, or any z if n ≤ 0; n ≥ -170 (-34 in float32)",
        [*([integers(-9, 9), *region] for region in DISC), [integers(-9, 0), log_uniform(1.001, 1e9)]],
        edges=[(0, INF, -1), (0, 0, 0), (-2, INF, 0), (-1, 1, INF), (1, 1, INF)],
        integer_args=[n],
    ),
    Case(
        sp.polylog(y, z),
        polylog,
        "z ≤ 1, with the limit at 1; y ≥ -170 (-34 in float32)",
        [
            *([uniform(-6, 6), *region] for region in DISC),
            [uniform(-30, 60), log_uniform(-1e-3, -1e30)],
        ],
        edges=[
            (0.5, 1, INF),
            (2.5, 0, 0),
            (-2.5, 0, 0),
            (2.5, 2, NAN),
            (2.5, -INF, -INF),
            (INF, -3, -3),
            (-200.5, 0.9, NAN),
        ],
    ),
]
