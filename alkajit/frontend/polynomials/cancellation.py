"""Measures how far a polynomial's terms cancel."""

import functools
import math

import numpy as np

from ...ir.ranges import Range
from .roots import Coefficients

_SAMPLES_PER_UNIT, _MOST_SAMPLES = 16, 512  # of the logarithm of the variable's size
_RAYS = 16  # in the upper half of the complex plane


@functools.lru_cache(maxsize=1024)
def bits_lost(coefficients: Coefficients, within: Range | None) -> float:
    """The most bits by which the terms exceed the value, in this range or else in the complex plane.

    Any polynomial loses all beside a root, where rounding the variable does as much harm. So the value is
    taken at a small angle to each side, about the distance between roots. Past 50, it is only a lower bound.
    """
    degree = len(coefficients) - 1
    powers = np.array([k for k, one in enumerate(coefficients) if one])
    sizes = np.array([math.log(abs(coefficients[k])) for k in powers])
    signs = np.array([1 if coefficients[k] > 0 else -1 for k in powers])
    # Past these, the first or the last term outweighs the others.
    lowest = ((sizes[0] - sizes[1:]) / powers[1:]).min() - 1
    highest = ((sizes[:-1] - sizes[-1]) / (degree - powers[:-1])).max() + 1
    count = min(math.ceil((highest - lowest) * _SAMPLES_PER_UNIT), _MOST_SAMPLES)
    logarithms = np.linspace(lowest, highest, count)[:, None]
    exponents = sizes + logarithms * powers
    angles = np.linspace(0, np.pi, _RAYS if within is None else 2)
    with np.errstate(all="ignore"):
        terms = np.exp(exponents - exponents.max(axis=1, keepdims=True))
        values = [
            abs(np.einsum("sk,ka->sa", terms * signs, np.exp(1j * np.outer(powers, angles + side / degree))))
            for side in (-1, 1)
        ]
        ratios = terms.sum(axis=1, keepdims=True) / np.maximum(*values)
        if within is not None:
            points = np.exp(logarithms) * [1, -1]
            ratios = ratios[(within.low <= points) & (points <= within.high)]
    return math.log2(ratios.max(initial=1))
