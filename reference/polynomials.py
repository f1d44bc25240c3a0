"""Cases for the orthogonal polynomials and spherical harmonics."""

import math

import mpmath as mp
import numpy as np
import sympy as sp

from .case import INF, NAN, Case, a, b, integers, log_uniform, m, n, near, uniform, x, y

DEGREES = "integer n, |n| ≤ 10⁶"
NATURAL = "integer n from 0 to 10⁶"
FROM_MINUS_TWO = "integer n from −2 to 10⁶"
SIZES = (
    "parameters up to 10⁹⁹ in size (10⁹ in float32); with one far below −1, NaN where all digits cancel, at "
)
USUAL, HIGH, UNIT = integers(0, 20), integers(21, 150), uniform(-1, 1)
ENDS = [near(1, -1e-15, -0.1), near(-1, 1e-15, 0.1)]
SYMMETRIC = [
    [USUAL, UNIT],
    [integers(-30, 30), uniform(-3, 3)],
    *([HIGH, sampler] for sampler in (UNIT, *ENDS, log_uniform(1e-300, 1), near(1, 1e-15, 1))),
    [integers(0, 9), log_uniform(-1, -1e300)],
]


def _explicit(terms):
    """An oracle that sums `terms` (DLMF 18.5) with as many extra bits as cancel. mpmath's fail at zeros."""

    def exact(n, *arguments):
        for extra in (3 * int(n) + 100, 10 * int(n) + 2000):
            with mp.extraprec(extra):
                found = terms(int(n), *arguments)
                total = mp.fsum(found)
            if not found or mp.mag(total) + extra > max(map(mp.mag, found)):
                break
        return total

    return exact


def _products(count, factor):
    values = [mp.mpf(1)]
    for k in range(count):
        values.append(values[-1] * factor(k))
    return values


def _convolved(n, first, second):
    return [p * q for p, q in zip(_products(n, first), _products(n, second)[::-1], strict=True)]


@_explicit
def _jacobi(n, a, b, x):
    return _convolved(
        n, lambda k: (n + a - k) / (k + 1) * (x + 1) / 2, lambda k: (n + b - k) / (k + 1) * (x - 1) / 2
    )


@_explicit
def _assoc_laguerre(n, a, x):
    return _convolved(n, lambda k: (n + a - k) / (k + 1), lambda k: -x / (k + 1))


@_explicit
def _gegenbauer(n, a, x):
    rising, powers = _products(n, lambda k: a + k), _products(n, lambda k: 2 * x / (k + 1))
    return [(-1) ** k * rising[n - k] * powers[n - 2 * k] / math.factorial(k) for k in range(n // 2 + 1)]


@_explicit
def _hermite_polynomial(n, x):
    counts = _products(n // 2, lambda k: mp.mpf(n - 2 * k) * (n - 2 * k - 1) / (-2 * k - 2))
    return [count * x ** (n - 2 * k) for k, count in enumerate(counts)]


def _hermite_prob(n, x):
    return _hermite_polynomial(n, x) if n >= 0 else mp.hermite(n, x / mp.sqrt(2)) / mp.sqrt(2) ** n


def _hermite(n, x):
    return mp.sqrt(2) ** n * _hermite_prob(n, mp.sqrt(2) * x)


def _laguerre(n, x):
    return _assoc_laguerre(n, mp.mpf(0), x) if n >= 0 else mp.exp(x) * _laguerre(-1 - n, -x)


def _chebyshevt(n, x):
    return (_chebyshevu(n, x) - _chebyshevu(n - 2, x)) / 2


def _chebyshevu(n, x):
    return _gegenbauer(n, mp.mpf(1), x) if n >= -1 else -_chebyshevu(-2 - n, x)


def _assoc_legendre(n, m, x, sine=None):
    n, sine = max(n, -1 - n), mp.sqrt((1 - x) * (1 + x)) if sine is None else sine
    if m < 0:
        return (-1) ** m * _assoc_legendre(n, -m, x, sine) / mp.rf(n + m + 1, -2 * m) if -m <= n else mp.nan
    return mp.fac2(2 * m - 1) * (-sine) ** int(m) * _gegenbauer(n - m, m + 0.5, x)


def _ynm(n, m, polar, azimuth):
    if abs(m) > n:
        return mp.mpf(0)
    norm = mp.sqrt((2 * n + 1) / (4 * mp.pi) * mp.factorial(n - m) / mp.factorial(n + m))
    return norm * _assoc_legendre(n, m, mp.cos(polar), abs(mp.sin(polar))) * mp.expj(m * azimuth)


def _znm(n, m, polar, azimuth):
    value = _ynm(n, m, polar, azimuth)
    return (value.imag if m < 0 else value.real) * (mp.sqrt(2) if m else 1)


def _orders(degrees, *others):
    """A sampler of a degree n, an order from -n to n, and the other arguments."""

    def draw(rng, count, dtype):
        n = degrees(rng, count, dtype)
        return [
            n,
            np.round(n * rng.uniform(-1, 1, count)),
            *(sampler(rng, count, dtype) for sampler in others),
        ]

    return draw


def _halves(low, high):
    return lambda *where: integers(2 * low, 2 * high)(*where) / 2


def _negative(rng, count, dtype):
    return rng.uniform(-20 if dtype == "float64" else -9, 0, count)


def _integer_peer(name):
    """A peer that passes the degree as an integer, which selects SciPy's fast loop."""
    return lambda special, n, *others: getattr(special, name)(n.astype(int), *others)


def _of_degree(function, exact, domain, regions, edges, peer):
    return Case(function, exact, domain, regions, edges, _integer_peer(peer), integer_args=[n])


TURN = uniform(0, 2 * math.pi)
SPHERE = [
    _orders(USUAL, uniform(0, math.pi), TURN),
    [integers(0, 5), integers(-7, 7), uniform(-7, 7), uniform(-7, 7)],
    _orders(HIGH, uniform(0, math.pi), TURN),
    _orders(HIGH, near(math.pi / 2, 1e-9, 0.1), TURN),
    [HIGH, integers(-2, 2), log_uniform(1e-30, 1), TURN],
    [HIGH, integers(-2, 2), near(math.pi, -1e-6, -1), TURN],
]
HERMITE = [
    [USUAL, uniform(-5, 5)],
    [integers(21, 400), uniform(-30, 30)],
    [integers(21, 400), log_uniform(1e-300, 1)],
    [integers(0, 9), log_uniform(-1, -1e300)],
    [integers(-2, -1), uniform(-9, 9)],
    [integers(-2, -1), log_uniform(1e-9, 1e9)],
]

CASES = [
    _of_degree(
        sp.legendre(n, x),
        lambda n, x: _assoc_legendre(n, mp.mpf(0), x),
        DEGREES,
        SYMMETRIC,
        [
            (0, INF, 1),
            (3, -INF, -INF),
            (9999, -1, -1),
            (-1, 0.5, 1),
            (2.5, 0.5, NAN),
            (2e6, 0.5, NAN),
            (0, NAN, NAN),
        ],
        "eval_legendre",
    ),
    _of_degree(
        sp.chebyshevt(n, x),
        _chebyshevt,
        DEGREES,
        SYMMETRIC,
        [(0, INF, 1), (3, -INF, -INF), (9999, -1, -1), (6, 0, -1), (2.5, 0.5, NAN), (INF, 0.5, NAN)],
        "eval_chebyt",
    ),
    _of_degree(
        sp.chebyshevu(n, x),
        _chebyshevu,
        DEGREES,
        SYMMETRIC,
        [(-1, INF, 0), (3, -INF, -INF), (9999, -1, -1e4), (6, 0, -1), (-0.5, 0.5, NAN), (-1, NAN, NAN)],
        "eval_chebyu",
    ),
    _of_degree(
        sp.hermite(n, x),
        _hermite,
        FROM_MINUS_TWO,
        HERMITE,
        [
            (0, INF, 1),
            (3, -INF, -INF),
            (4, INF, INF),
            (999, 0, 0),
            (998, 0, -INF),
            (-3, 1, NAN),
            (0.5, 1, NAN),
        ],
        "eval_hermite",
    ),
    _of_degree(
        sp.hermite_prob(n, x),
        _hermite_prob,
        FROM_MINUS_TWO,
        HERMITE,
        [(4, 0, 3), (5, -INF, -INF)],
        "eval_hermitenorm",
    ),
    _of_degree(
        sp.laguerre(n, x),
        _laguerre,
        DEGREES,
        [
            [USUAL, uniform(0, 20)],
            [integers(-30, 30), uniform(-50, 50)],
            [HIGH, uniform(-100, 900)],
            [integers(-150, -1), uniform(-900, 100)],
            [HIGH, log_uniform(1e-20, 1)],
            [integers(-4, 9), log_uniform(1, 1e300)],
        ],
        [
            (0, INF, 1),
            (3, INF, -INF),
            (3, -INF, INF),
            (999, 0, 1),
            (-3, -INF, 0),
            (-3, INF, INF),
            (0.5, 1, NAN),
        ],
        "eval_laguerre",
    ),
    _of_degree(
        sp.assoc_laguerre(n, a, x),
        _assoc_laguerre,
        f"{NATURAL}; {SIZES}x < 0",
        [
            [USUAL, uniform(-0.9, 5), uniform(0, 20)],
            [HIGH, uniform(-1, 100), uniform(-100, 900)],
            [integers(0, 60), uniform(-40, 0), uniform(0, 60)],
            [integers(0, 60), _negative, log_uniform(-0.1, -100)],
            [integers(0, 60), _halves(-40, 0), log_uniform(1e-9, 10)],
            [integers(0, 9), log_uniform(1, 1e9), log_uniform(1e-30, 1e300)],
        ],
        [
            (-1, 1, 2, 0),
            (-2, 0.5, 2, NAN),
            (2, -2, 2**-30, 2**-61),
            (3, 2, 0, 10),
            (3, -2, INF, -INF),
            (90, -70.5, -6, NAN),
            (2, INF, 1, NAN),
        ],
        "eval_genlaguerre",
    ),
    _of_degree(
        sp.gegenbauer(n, a, x),
        _gegenbauer,
        f"{DEGREES}; {SIZES}|x| > 1",
        [
            [USUAL, uniform(-0.4, 5), UNIT],
            *([HIGH, uniform(-1, 9), sampler] for sampler in (UNIT, *ENDS, log_uniform(1e-300, 1))),
            [integers(-3, 60), uniform(-30, 0), UNIT],
            [integers(0, 60), _negative, log_uniform(1, 100)],
            [integers(0, 60), _halves(-30, 0), ENDS[0]],
            [integers(0, 40), log_uniform(1e-300, 1e9), uniform(-2, 2)],
            [integers(0, 9), _halves(-5, 5), log_uniform(-1, -1e300)],
        ],
        [(-2, 1, 2, 0), (0, 0, 2, 1), (3, 0, INF, 0), (5, -2, 0.3, 0), (3, 2, -1, -20), (3, -0.5, INF, -INF)],
        "eval_gegenbauer",
    ),
    _of_degree(
        sp.jacobi(n, a, b, x),
        _jacobi,
        f"{NATURAL}; {SIZES}|x| > 1",
        [
            [USUAL, uniform(-0.9, 5), uniform(-0.9, 5), UNIT],
            *([HIGH, uniform(-1, 9), uniform(-1, 9), sampler] for sampler in (UNIT, *ENDS)),
            [integers(0, 40), uniform(-30, 30), uniform(-30, 30), UNIT],
            [integers(0, 40), _halves(-30, 5), _halves(-30, 5), UNIT],
            [integers(0, 40), _negative, _negative, uniform(-3, 3)],
            [integers(0, 9), log_uniform(1e-9, 1e9), log_uniform(1e-9, 1e9), UNIT],
            [USUAL, *[log_uniform(1e-30, 1)] * 3],
            [integers(0, 9), _halves(-6, 3), _halves(-6, 3), log_uniform(-1, -1e300)],
        ],
        [
            (-1, 1, 1, 2, 0),
            (0, 1, 2, INF, 1),
            (3, 1, 2, -INF, -INF),
            (3, 1, 2, -1, -10),
            (2, -1, -1, 3, 2),
            (1, 1, -3, INF, 2),
        ],
        "eval_jacobi",
    ),
    Case(
        sp.assoc_legendre(n, m, x),
        _assoc_legendre,
        f"{DEGREES}; integer m ≥ −n; |x| ≤ 1 for odd m",
        [
            _orders(USUAL, UNIT),
            [integers(-9, 9), integers(-9, 9), uniform(-2, 2)],
            *(_orders(HIGH, sampler) for sampler in (UNIT, *ENDS, log_uniform(1e-300, 1))),
            _orders(integers(0, 9), log_uniform(1, 1e300)),
        ],
        [(3, 1, 1, 0), (3, 0, -1, -1), (2, 3, 0.5, 0), (2, 2, INF, -INF), (1, 1, 2, NAN), (2, 0.5, 0.5, NAN)],
        lambda special, n, m, x: special.lpmv(m, n, x),
        integer_args=[n, m],
    ),
    Case(
        sp.Ynm(n, m, x, y),
        _ynm,
        f"{NATURAL}; integer m",
        SPHERE,
        [
            (0, 0, 1, 1, 0.5 / math.sqrt(math.pi)),
            (3, 1, 0, 1, 0),
            (-1, 0, 1, 1, NAN),
            (2, 0.5, 1, 1, NAN),
            (2, 1, INF, 1, NAN),
        ],
        lambda special, n, m, x, y: special.sph_harm_y(n.astype(int), m.astype(int), x, y),
        integer_args=[n, m],
        is_complex=True,
    ),
    Case(sp.Znm(n, m, x, y), _znm, f"{NATURAL}; integer m", SPHERE[:2], integer_args=[n, m]),
    Case(
        sp.Ynm(5, 2, x, y),
        lambda x, y: mp.spherharm(5, 2, x, y),
        "all",
        [[uniform(0, math.pi), TURN], [log_uniform(-1e-30, -1e3), TURN]],
        peer=lambda special, x, y: special.sph_harm_y(5, 2, x, y),
        is_complex=True,
    ),
    Case(
        sp.jacobi(7, a, b, x, evaluate=False),
        lambda *arguments: mp.jacobi(7, *arguments),
        "as for any n",
        [[uniform(-0.9, 5), uniform(-0.9, 5), UNIT], [uniform(-9, 5), uniform(-9, 5), log_uniform(1, 1e30)]],
        peer=lambda special, *arguments: special.eval_jacobi(7, *arguments),
    ),
]
