import math

import mpmath as mp
import sympy as sp

from .case import INF, NAN, Case, between, m, n, near, sized, whole, x, y, z
from .gamma_oracles import binomial, digamma, eta, gammas, harmonic, hurwitz, polygamma, polylog, roomy


def by_precision(double, single):
    return lambda rng, count, dtype: (double if dtype == "float64" else single)(rng, count, dtype)


def beside_poles(most):
    def draw(rng, count, dtype):
        offsets = by_precision(sized(1e-12, 0.1), sized(1e-4, 0.1))(rng, count, dtype)
        return whole(-most, 0)(rng, count, dtype) + offsets * rng.choice([-1, 1], count)

    return draw


def fractional(low, high):
    """Never whole, even in float32."""
    return lambda *where: whole(low, high)(*where) + between(0.05, 0.95)(*where)


def odd(low, high):
    return lambda *where: 2 * whole(low // 2, high // 2)(*where) + 1


TINY, HUGE, USUAL = sized(1e-300, 1), sized(1, 1e300), between(0.2, 6)
LINE = [
    [USUAL],
    [TINY],
    [sized(-1e-300, -1)],
    [between(-30, 30)],
    [fractional(-190, 190)],
    [beside_poles(30)],
]
ZEROS = [[near(center, side * 1e-15, side * 0.1)] for center in (1, 2) for side in (1, -1)]
PLANE = [
    [between(-30, 30)] * 2,
    [fractional(-700, 700)] * 2,
    [between(0, 200)] * 2,
    [HUGE, between(-3, 3)],
    [sized(10, 1e6), between(-40, 40)],
    [between(-3, 3), sized(10, 1e15)],
    [TINY, between(-30, 300)],
    [TINY, HUGE],
    [between(-30, 300), TINY],
    [sized(-1e-300, -1), TINY],
    [beside_poles(60), whole(-60, 60)],
    [beside_poles(20)] * 2,
]
WHOLE_PLANE = [[whole(-70, 70)] * 2, [whole(-1000, 1000)] * 2]
RIGHT = [[between(1.2, 6)], [TINY], [HUGE], [between(0, 40)], [fractional(-60, 0)], [beside_poles(9)]]
ORDERS = [
    [between(-30, 30)],
    [TINY],
    [sized(-1e-300, -1)],
    [fractional(-280, 0)],
    [sized(7, 1e3)],
    *([by_precision(near(1, side * 1e-15, side), near(1, side * 1e-6, side))] for side in (1, -1)),
]
DISC = [[between(-0.8, 0.8)], [between(-3, 1)], [TINY], [sized(-1e-300, -1e300)], [near(1, -1e-7, -0.5)]]
SIGNED_POLES = "real; NaN at a pole where the sign changes"


def unevaluated(function, *args):
    return sp.Function.__new__(function, *args, evaluate=False)


def of_two(expr, exact, regions, edges, peer=None):
    """At whole arguments the function may have no neighbours, or only poles."""
    return [
        Case(expr, exact, SIGNED_POLES, [regions, *PLANE], edges, peer),
        Case(
            expr.func(n, m),
            exact,
            "whole, of either sign",
            [[whole(1, 30), whole(1, 12)], *WHOLE_PLANE],
            peer=peer,
            counts=[n, m],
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
        [*LINE[:5], [whole(0, 170)]],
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
        "whole n ≥ -1; x ≥ 0 if n = -1",
        [
            [whole(1, 6), USUAL],
            *([whole(0, 12), *one] for one in RIGHT[1:]),
            [whole(13, 400), sized(1, 3000)],
        ],
        edges=[(0.5, 1, NAN), (-2, 1, NAN), (-1, 1, -math.log(2 * math.pi) / 2), (3, -1, INF), (3, INF, 0)],
        peer=lambda special, n, x: special.polygamma(n, x),
        counts=[n],
    ),
    Case(
        sp.multigamma(x, 3),
        lambda x: mp.pi**1.5 * mp.fprod(mp.gamma(x - k / 2) for k in range(3)),
        SIGNED_POLES,
        [[between(1.2, 6)], [between(-9, 80)]],
        edges=[(-1, NAN), (INF, INF)],
    ),
    Case(
        unevaluated(sp.multigamma, x, n),
        lambda n, x: mp.fprod(mp.pi ** (k / 2) * mp.gamma(x - k / 2) for k in range(int(n))),
        "whole n from 1 to 1000",
        [[whole(1, 6), between(3, 9)], [whole(1, 9), between(-5, 20)]],
        edges=[(0, 2, NAN), (1.5, 2, NAN), (1001, 600, NAN)],
        counts=[n],
    ),
    *of_two(
        sp.beta(x, y),
        roomy(lambda x, y: gammas([x, y], [x + y]) if x * y or min(x, y) < 0 else mp.inf),
        [between(0.5, 5)] * 2,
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
        [between(4, 8), between(0.5, 3)],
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
        roomy(lambda x, y: gammas([x + y], [x])),
        [between(0.5, 5)] * 2,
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
        roomy(lambda x, y: gammas([x + 1], [x - y + 1])),
        [between(4, 8), between(0.5, 3)],
        [(-3, 0.5, NAN), (0.5, 2.5, 0), (INF, 0.5, INF), (INF, -0.5, 0), (-INF, 2, INF), (2, -INF, 0)],
    ),
    Case(
        sp.catalan(x),
        lambda x: 4**x * gammas([x + 0.5], [0.5, x + 2]),
        SIGNED_POLES,
        [*LINE, [fractional(-600, 600)], [whole(0, 40)]],
        edges=[(-1, -0.5), (-2, 0), (-0.5, NAN), (-1.5, NAN), (INF, INF)],
    ),
    Case(
        sp.factorial2(n),
        mp.fac2,
        "whole n ≥ 0, and odd n < 0",
        [[whole(1, 12)], [whole(0, 320)], [odd(-320, -1)]],
        edges=[(0, 1), (-1, 1), (-2, NAN), (2.5, NAN), (1e9, INF), (INF, INF), (-INF, NAN)],
        peer=lambda special, n: special.factorial2(n.astype(int)),
        counts=[n],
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
        [*RIGHT, [sized(-1e-300, -1)]],
        edges=[(0, 0), (-1, -INF), (INF, math.pi**2 / 6)],
    ),
    Case(
        sp.harmonic(x, y),
        harmonic,
        "x ≥ -1, or any x if y is whole; y ≥ -250 (-60 in float32)",
        [
            [USUAL, between(0.2, 6)],
            [sized(1e-30, 1e30), between(-6, 9)],
            [between(-1, 60), between(-40, 40)],
            [sized(1e-3, 1e3), near(1, 1e-6, 0.1)],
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
        [[between(1.2, 6)], *ORDERS],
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
        "y ≥ 0, or any y if x is whole; x ≥ -250 (-60 in float32)",
        [
            [between(1.2, 6), USUAL],
            [between(-3, 3), sized(1e-300, 1e300)],
            [between(-12, 12), between(0, 25)],
            [between(-58, 60), sized(0.01, 100)],
            [sized(10, 500), sized(0.3, 30)],
            [beside_poles(3), between(0, 9)],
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
        "whole n ≥ -250 (-60 in float32)",
        [[whole(2, 9), fractional(-30, 30)], [whole(-20, 0), between(-40, 40)]],
        counts=[n],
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
        "y ≥ 0, or any y if x is whole; x ≥ -250 (-60 in float32)",
        [[USUAL, USUAL], [between(-4, 4), sized(1e-30, 1e30)], [between(-20, 30), between(0, 60)]],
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
        [*([whole(-9, 9), *one] for one in DISC), [whole(-9, 0), sized(1.001, 1e9)]],
        edges=[(0, INF, -1), (0, 0, 0), (-2, INF, 0), (-1, 1, INF), (1, 1, INF)],
        counts=[n],
    ),
    Case(
        sp.polylog(y, z),
        polylog,
        "z ≤ 1, with the limit at 1; y ≥ -170 (-34 in float32)",
        [
            *([between(-6, 6), *one] for one in DISC),
            [between(-30, 60), sized(-1e-3, -1e30)],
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
