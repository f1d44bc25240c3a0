"""Fits for Lambert's W."""

from mpmath import mp

from alkajit.special.lambert import LOWER_SHIFT, NEAR, PRINCIPAL_SHIFT
from . import Fit

_GUESS = 3e-4  # its fifth power is lost in rounding


def _rise(branch):
    return lambda root: (mp.lambertw((root**2 - 1) / mp.e, branch).real + 1) / root


def _principal(inverse):
    logarithm = 1 / inverse - PRINCIPAL_SHIFT
    return mp.lambertw(((2 * mp.exp(logarithm) - 1) ** 2 - 1) / mp.e).real / logarithm


def _lower(inverse):
    depth = 1 / inverse - LOWER_SHIFT
    return -mp.lambertw(-mp.exp(-1 - depth**2), -1).real / (1 + depth**2)


FITS = {
    "principal_rise": Fit(_rise(0), 0, NEAR, roundings=2),
    "lower_rise": Fit(_rise(-1), 0, NEAR, roundings=2),
    "principal_guess": Fit(
        _principal, 1 / (PRINCIPAL_SHIFT + 356), 1 / (PRINCIPAL_SHIFT - 0.4), tolerance=_GUESS
    ),
    "lower_guess": Fit(_lower, 1 / (LOWER_SHIFT + 28), 1 / (LOWER_SHIFT + 0.35), tolerance=_GUESS),
}
