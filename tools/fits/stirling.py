"""The fit for the remainder of Stirling's formula."""

from mpmath import mp

from alkajit.special.stirling import FROM
from . import Fit


def _correction(inverse_square):
    x = 1 / mp.sqrt(inverse_square)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


FITS = {"correction": Fit(_correction, 0, FROM**-2, center=0)}
