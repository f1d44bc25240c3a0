"""Fits for the Bessel and Airy functions."""

import functools

from mpmath import mp

from alkajit.special import bessel_large as large
from alkajit.special.airy import GROWTH_FROM
from alkajit.special.bessel_low import FAR, SQUARED_ZEROS
from alkajit.special.bessel_moderate import HANKEL_FROM, SCALED_K_FROM
from alkajit.special.bessel_series import SMALL_EXPONENT
from . import Fit

_POWERS = 11  # of the square of the order


@functools.cache
def _hankel_pq(order, x):
    """Hankel's P + iQ."""
    return mp.hyperu(order + 0.5, 2 * order + 1, -2j * x) * mp.mpc(0, -2 * x) ** (order + 0.5)


def _scaled_k(order, x):
    return mp.besselk(order, x) * mp.exp(x) * mp.sqrt(x)


def _growth(order, x):
    """The slowly varying factor of Bi (order 1/3) or of its derivative (order 2/3)."""
    return (mp.besseli(order, x) + mp.besseli(-order, x)) * mp.exp(-x) * mp.sqrt(mp.pi * x / 2)


def _of_small_orders(name, function, least):
    """A fit in 1/x for each power of order**2 - 1/2, from interpolation at Chebyshev nodes in that."""
    nodes = [mp.cospi((node + mp.mpf(0.5)) / _POWERS) / 2 for node in range(_POWERS)]
    to_powers = mp.matrix([[node**power for power in range(_POWERS)] for node in nodes]) ** -1

    @functools.cache
    def coefficients(inverse):
        return to_powers * mp.matrix([function(mp.sqrt(node + 0.5), 1 / inverse) for node in nodes])

    def fit(power):
        size = abs(coefficients(mp.one / least)[power]) / 2**power
        return Fit(lambda t: coefficients(t)[power], 0, 1 / least, is_absolute=True, roundings=0.5 / size)

    return {f"{name}{power}": fit(power) for power in range(_POWERS - 1)}


def _in_square(function, end, **options):
    return Fit(lambda square: function(mp.sqrt(square)), 0, end**2, **options)


def _low_order(n):
    zeros = list(map(mp.mpf, SQUARED_ZEROS[n]))

    def j(x):
        return mp.besselj(n, x) / x**n / mp.fprod(x * x - zero for zero in zeros)

    def y(x):
        return (mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)) / x**n

    def log_k(x):
        return -mp.besseli(n, x) / (-x) ** n

    def k(x):
        return (mp.besselk(n, x) - n / x) / x**n - mp.log(x) * log_k(x)

    return {
        f"j{n}": _in_square(j, FAR, center=FAR**2),  # from there, its terms have one sign
        f"y{n}": _in_square(y, FAR, is_absolute=True, roundings=0.25),
        f"i{n}": _in_square(lambda x: mp.besseli(n, x) / x**n, FAR, center=0),
        f"log_k{n}": _in_square(log_k, SCALED_K_FROM, center=0),
        f"k{n}": _in_square(k, SCALED_K_FROM, center=0, is_absolute=True),
        f"far_p{n}": _in_square(lambda t: _hankel_pq(n, 1 / t).real / mp.sqrt(mp.pi), 1 / FAR, center=0),
        f"far_q{n}": _in_square(
            lambda t: _hankel_pq(n, 1 / t).imag / mp.sqrt(mp.pi) / t, 1 / FAR, center=0, roundings=16
        ),
        f"far_i{n}": Fit(
            lambda t: mp.besseli(n, 1 / t) * mp.exp(-1 / t) / mp.sqrt(t), 0, 1 / FAR, roundings=2
        ),
        f"growth{n}": Fit(lambda t: _growth(mp.mpf(n + 1) / 3, 1 / t), 0, 1 / GROWTH_FROM),
    }


def _gamma(mu):
    return 2**-mu * mp.rgamma(1 + mu)


def _atanh_tail(q):
    """(atanh(s) - s) / s**3, at s**2."""
    return mp.hyp2f1(1, 1.5, 2.5, q) / 3


@functools.cache
def _q_at(zeta):
    ends = (0, 1 - mp.mpf(2) ** -20) if zeta > 0 else (-10, 0)
    return mp.findroot(
        lambda q: q * mp.cbrt(1.5 * _atanh_tail(q)) ** 2 - zeta, ends, solver="anderson", maxsteps=99
    )


def _olver(last, zeta):
    """A_k for last = 2k, and B_k for last = 2k + 1 (DLMF 10.20.10, 10.20.11)."""
    p, root, total = 1 / mp.sqrt(_q_at(zeta)), mp.sqrt(zeta), 0
    for j in range(last + 1):
        airy = mp.fprod(range(2 * j + 1, 6 * j, 2)) / (216**j * mp.factorial(j))
        airy *= 1 if last % 2 else mp.mpf(1 + 6 * j) / (1 - 6 * j)
        debye = [mp.mpf(ratio.numerator) / ratio.denominator for ratio in large.debye_polynomial(last - j)]
        total += airy * (1.5 / root**3) ** j * p ** (last - j) * mp.polyval(debye[::-1], p * p)
    return mp.re(-total / root if last % 2 else total)


def _olver_fit(last):
    radius = 1.01 * (1.5 * large.MIN_EXPONENT[0] / large.MIN_ORDER[0]) ** (2 / 3)
    roundings = min(large.MIN_ORDER) ** last * 8
    return Fit(functools.partial(_olver, last), -radius, radius, is_absolute=True, roundings=roundings)


FITS = {
    **_low_order(0),
    **_low_order(1),
    **_of_small_orders("p", lambda order, x: _hankel_pq(order, x).real, HANKEL_FROM),
    **_of_small_orders("q", lambda order, x: _hankel_pq(order, x).imag, HANKEL_FROM),
    **_of_small_orders("decay", _scaled_k, SCALED_K_FROM),
    "gamma_even": _in_square(lambda mu: (_gamma(mu) + _gamma(-mu)) / 2, 0.5, center=0, roundings=0.25),
    "gamma_odd": _in_square(lambda mu: (_gamma(mu) - _gamma(-mu)) / (2 * mu), 0.5, center=0),
    "sinh_over_x": _in_square(lambda x: mp.sinh(x) / x, SMALL_EXPONENT, center=0),
    "versine_over_square": _in_square(lambda mu: (1 - mp.cospi(mu)) / mu**2, 0.5, center=0),
    "atanh_tail": Fit(_atanh_tail, -large.NEAR_TURNING, large.NEAR_TURNING),
    **{
        f"olver_{'ab'[last % 2]}{last // 2}": _olver_fit(last)
        for last in range(1, 2 * max(large.OLVER_TERMS))
    },
}
