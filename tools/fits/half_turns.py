"""The fit for sin(pi x)."""

from mpmath import mp

from . import Fit


def _sine(square):
    x = mp.sqrt(square)
    return (mp.sinpi(x) / x - 2) / (0.25 - square)


FITS = {"sine": Fit(_sine, 0, 0.25, center=0)}
