"""Fits for the digamma function and the harmonic numbers."""

from mpmath import mp

from alkajit.special.digamma import FAR, ZERO
from . import Fit


def _near(t):
    return mp.digamma(1 + t) * (1 + t) / (1 + t - mp.findroot(mp.digamma, 1 + ZERO))


def _far(inverse_square):
    x = 1 / mp.sqrt(inverse_square)
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) * x**2


FITS = {
    "near": Fit(_near, 0, 1),
    "far": Fit(_far, 0, FAR**-2, center=0, roundings=100),  # it adds under a thousandth
    "harmonic": Fit(lambda x: mp.harmonic(x) / x, -0.125, 0.125),
}
