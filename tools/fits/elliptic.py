"""Fits for the complete elliptic integrals."""

import functools

from mpmath import mp

from . import Fit

_TERMS = 11
_NODES = 80


@functools.cache
def _parts(integral, power):
    """P and Q, for which integral(1 - x) is P(x) - x**power log(x) Q(x), by least squares.

    The true P and Q are singular at 1. Only together do they have short polynomials.
    """
    nodes = [mp.sinpi(mp.mpf(node) / (2 * _NODES)) ** 4 for node in range(1, _NODES + 1)]
    nodes += [mp.mpf(10) ** -digits for digits in (8, 10, 15, 25, 40)]
    rows = [
        [weight * x**k / value for weight in (1, -(x**power) * mp.log(x)) for k in range(_TERMS)]
        for x in nodes
        for value in [integral(1 - x)]
    ]
    found = list(mp.qr_solve(mp.matrix(rows), mp.ones(len(rows), 1))[0])
    return found[:_TERMS], found[_TERMS:]


def _part(integral, power, which):
    return Fit(lambda x: mp.polyval(_parts(integral, power)[which][::-1], x), 0, 1, center=0)


FITS = {
    "first_plain": _part(mp.ellipk, 0, 0),
    "first_logarithmic": _part(mp.ellipk, 0, 1),
    "second_plain": _part(mp.ellipe, 1, 0),
    "second_logarithmic": _part(mp.ellipe, 1, 1),
}
