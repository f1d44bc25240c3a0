"""Cases for the elliptic integrals and Lambert's W."""

import math

import mpmath as mp
import numpy as np
import sympy as sp

from .case import INF, NAN, Case, integers, log_uniform, m, n, near, uniform, x

BELOW_ONE = [log_uniform(1e-300, 1), log_uniform(-1e-300, -1e300), near(1, -1e-15, -1)]
RIGHT_ANGLE = near(math.pi / 2, -1e-16, -0.1)
BRANCH_POINT = near(-1 / math.e, 2e-8, 0.3)


def _by_carlson(integral):
    """An oracle for any amplitude, from `integral`, which takes the reduced amplitude's sine and cosine.

    mpmath's own functions integrate numerically where they are complex, which is slow.
    """

    def exact(*arguments):
        *parameters, angle = arguments
        with mp.extraprec(max(0, mp.mag(angle)) + 130):
            turns = mp.nint(angle / mp.pi)
            sine, cosine = mp.sin(angle - turns * mp.pi), mp.cos(angle - turns * mp.pi)
        with mp.extraprec(20):
            if max(parameters) * (1 if turns else sine**2) > 1:
                return mp.nan
            if turns and max(parameters) == 1 and integral is not _second:
                return turns * mp.inf
            return integral(*parameters, sine, cosine) + (turns and 2 * turns * integral(*parameters, 1, 0))

    return exact


def _first(m, s, c):
    return s * mp.elliprf(c**2, c**2 + (1 - m) * s**2, 1)


def _second(m, s, c):
    if m == 1:
        return mp.mpf(s)
    return _first(m, s, c) - m * s**3 / 3 * mp.elliprd(c**2, c**2 + (1 - m) * s**2, 1)


def _third(n, m, s, c):
    with mp.extraprec(max(0, mp.mag(n * s**2)) // 2):
        return _first(m, s, c) + n * s**3 / 3 * mp.elliprj(
            c**2, c**2 + (1 - m) * s**2, 1, c**2 + (1 - n) * s**2
        )


def _complete_third(n, m):
    if max(n, m) >= 1:
        return mp.inf if max(n, m) == 1 else mp.nan
    return _third(n, m, 1, 0)


def _almost_one(rng, count, dtype):
    return 1 - log_uniform(np.finfo(dtype).epsneg, 1)(rng, count, dtype)


def _above_one(rng, count, dtype):
    """Draw an m above 1, and an amplitude that keeps the integral real."""
    m = 1 + log_uniform(1e-6, 1e30)(rng, count, dtype)
    return [m, np.arcsin(rng.uniform(-1, 1, count) / np.sqrt(m))]


def _with_characteristic(draw):
    return lambda *where: [draw(*where), *_above_one(*where)]


def _characteristic_above_one(*where):
    n, angle = _above_one(*where)
    return [n, uniform(-3, 1)(*where), angle]


INCOMPLETE = [
    [uniform(0, 1), uniform(0, math.pi / 2)],
    [uniform(-5, 2), uniform(-10, 10)],
    [_almost_one, RIGHT_ANGLE],
    [_almost_one, near(-math.pi / 2, -1e-6, -0.1)],
    [log_uniform(-1, -1e300), uniform(-4, 4)],
    [log_uniform(-1, -1e300), log_uniform(1e-300, 1)],
    [log_uniform(1e-300, 1), log_uniform(1, 1e300)],
    _above_one,
]

CASES = [
    Case(
        sp.elliptic_k(m),
        mp.ellipk,
        "m ≤ 1",
        [[sampler] for sampler in (uniform(-2, 1), *BELOW_ONE, uniform(1, 9))],
        edges=[(0, math.pi / 2), (1, INF), (-INF, 0), (INF, NAN)],
        peer=lambda special, m: special.ellipk(m),
    ),
    Case(
        sp.I * sp.elliptic_k(m),
        lambda m: 1j * mp.ellipk(m),
        "any m, in an expression with I",
        [[uniform(-2, 3)], [near(1, 1e-6, 1e30)]],
        is_complex=True,
    ),
    Case(
        sp.elliptic_e(m),
        mp.ellipe,
        "m ≤ 1",
        [[sampler] for sampler in (uniform(-2, 1), *BELOW_ONE, uniform(1, 9))],
        edges=[(0, math.pi / 2), (1, 1), (-INF, INF), (INF, NAN)],
        peer=lambda special, m: special.ellipe(m),
    ),
    Case(
        sp.elliptic_pi(n, m),
        _complete_third,
        "n ≤ 1, m ≤ 1",
        [
            [uniform(-1, 1)] * 2,
            [uniform(-3, 3)] * 2,
            *([sampler, other] for sampler in BELOW_ONE[1:] for other in BELOW_ONE[1:]),
        ],
        edges=[
            (0, 0, math.pi / 2),
            (1, 0.5, INF),
            (0.5, 1, INF),
            (-INF, 0.5, 0),
            (0.5, -INF, 0),
            (1, 2, NAN),
        ],
    ),
    Case(
        sp.elliptic_f(x, m),
        _by_carlson(_first),
        "m sin²t ≤ 1 from 0 to x",
        INCOMPLETE,
        edges=[
            (0.5, 0, 0),
            (1, 1, math.atanh(math.sin(1))),
            (1, -2, -INF),
            (0.5, INF, INF),
            (-INF, 2, 0),
            (2, 3, NAN),
        ],
        peer=lambda special, m, x: special.ellipkinc(x, m),
    ),
    Case(
        sp.elliptic_e(x, m),
        _by_carlson(_second),
        "m sin²t ≤ 1 from 0 to x",
        INCOMPLETE,
        edges=[
            (0.5, 0, 0),
            (1, 2, 2 - math.sin(2)),
            (0.5, -INF, -INF),
            (-INF, 2, INF),
            (-INF, 0, 0),
            (2, 3, NAN),
        ],
        peer=lambda special, m, x: special.ellipeinc(x, m),
    ),
    Case(
        sp.elliptic_pi(n, x, m),
        _by_carlson(_third),
        "n sin²t ≤ 1 and m sin²t ≤ 1 from 0 to x",
        [
            [uniform(-1, 1), *INCOMPLETE[0]],
            [uniform(-5, 2), *INCOMPLETE[1]],
            [_almost_one, *INCOMPLETE[2]],
            [log_uniform(-0.1, -1e9), *INCOMPLETE[2]],
            [log_uniform(-1, -1e300), log_uniform(-1e-9, -1e300), uniform(-4, 4)],
            [log_uniform(-1, -1e300), log_uniform(-1e-9, -1e300), log_uniform(1e-200, 1)],
            [uniform(-1, 1), *INCOMPLETE[4]],
            _with_characteristic(log_uniform(-0.1, -1e40)),
            _characteristic_above_one,
        ],
        edges=[
            (-2, 0.5, 0, 0),
            (1, 0, 1, math.tan(1)),
            (1, 0, 2, INF),
            (-INF, 0, 2, 0),
            (0, -INF, 1, 0),
            (2, 0, 1, NAN),
        ],
    ),
    Case(
        sp.LambertW(x),
        mp.lambertw,
        "x ≥ −1/e, or the nearest number to that",
        [
            [sampler]
            for sampler in (
                uniform(-0.36, 10),
                uniform(-0.5, 0),
                BRANCH_POINT,
                log_uniform(1e-300, 1e300),
                log_uniform(1e-5, 1e5),
                log_uniform(-1e-20, -0.3),
            )
        ],
        edges=[(0, 0), (math.e, 1), (-1 / math.e, -1), (INF, INF), (-INF, NAN)],
        peer=lambda special, x: special.lambertw(x),
    ),
    Case(
        sp.LambertW(x, -1),
        lambda x: mp.lambertw(x, -1),
        "−1/e ≤ x ≤ 0",
        [
            [sampler]
            for sampler in (uniform(-0.36, 0), uniform(-0.5, 0.5), BRANCH_POINT, log_uniform(-1e-300, -0.3))
        ],
        edges=[(0, -INF), (-1 / math.e, -1), (INF, NAN), (-INF, NAN)],
        peer=lambda special, x: special.lambertw(x, -1),
    ),
    Case(
        sp.LambertW(x, n),
        lambda n, x: mp.lambertw(x, int(n)),
        "n is 0 or −1",
        [[integers(-2, 1), uniform(-0.4, 0.2)]],
        integer_args=[n],
    ),
]
