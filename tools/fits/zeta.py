"""Fits for the Riemann zeta function."""

from mpmath import mp

from alkajit.special.zeta import MIDDLE_FROM, NEAR_FROM, PRODUCT_FROM
from . import Fit

FITS = {
    "near": Fit(lambda s: (mp.zeta(s) - 1 / (s - 1) - 0.5) / s, NEAR_FROM, MIDDLE_FROM),
    "middle": Fit(mp.zeta, MIDDLE_FROM, PRODUCT_FROM),
}
