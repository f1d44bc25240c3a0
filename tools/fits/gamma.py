"""Fits for the gamma function near 1 and 2."""

from mpmath import mp

from . import Fit

FITS = {
    "reciprocal": Fit(lambda t: (mp.rgamma(1 + t) - 1) / t, -0.5, 0.5, is_absolute=True),
    "logarithm": Fit(lambda t: mp.loggamma(2 + t) / t, -0.5, 0.5),
}
