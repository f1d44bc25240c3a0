"""Estimates how many bits a polynomial loses to cancellation when it is evaluated term by term."""

import functools
import math

import numpy as np

from alkajit.ir.analysis.ranges import Range
from .roots import Coefficients

_SAMPLES_PER_UNIT, _MAX_SAMPLES = 16, 512  # of the logarithm of the variable's size
_RAYS = 16  # in the upper half of the complex plane
_MAX_CLUSTER_DEGREE = 32  # the time to find them grows with its cube


@functools.lru_cache(maxsize=1024)
def bits_lost(coefficients: Coefficients, within: Range | None) -> float:
    """Estimate the most bits lost to cancellation in this real range, or in the complex plane if None.

    The loss next to a simple root does not count: any polynomial has it, and rounding the variable does as
    much harm. Above 50, the result is only a lower bound.
    """
    return math.log2(max(_between_roots(coefficients, within), _in_clusters(coefficients, within)))


def _in_clusters(coefficients: Coefficients, within: Range | None) -> float:
    """The worst sum(|terms|) / |value| at the derivative's zeros, of which every root cluster has one."""
    if (degree := len(coefficients) - 1) > _MAX_CLUSTER_DEGREE:
        return 1
    # The variable is scaled so that the first and the last coefficient are equal in size.
    sizes = np.array([math.log(abs(c)) if c else -math.inf for c in coefficients])
    powers, unit = np.arange(degree + 1), (sizes[0] - sizes[-1]) / degree
    with np.errstate(all="ignore"):
        scaled = np.exp(sizes + powers * unit - sizes[0]) * [-1 if c < 0 else 1 for c in coefficients]
        if not np.isfinite(scaled * powers).all():
            return 1
        points = np.roots((scaled * powers)[:0:-1])
        if within is not None:
            unscaled = points.real * np.exp(unit)
            points = points.real[(within.low <= unscaled) & (unscaled <= within.high)]
        terms = scaled * points[:, None] ** powers
        ratios = abs(terms).sum(axis=1) / (abs(terms.sum(axis=1)) + abs((terms * powers).sum(axis=1)))
    return min(float(np.nanmax(ratios, initial=1)), 2.0**53)


def _between_roots(coefficients: Coefficients, within: Range | None) -> float:
    """The worst sum(|terms|) / |value| along rays from 0, sampled just off each ray to miss the roots."""
    degree = len(coefficients) - 1
    powers = np.array([k for k, c in enumerate(coefficients) if c])
    sizes = np.array([math.log(abs(coefficients[k])) for k in powers])
    signs = np.array([1 if coefficients[k] > 0 else -1 for k in powers])
    # Past these, the first or the last term outweighs the others.
    lowest = ((sizes[0] - sizes[1:]) / powers[1:]).min() - 1
    highest = ((sizes[:-1] - sizes[-1]) / (degree - powers[:-1])).max() + 1
    count = min(math.ceil((highest - lowest) * _SAMPLES_PER_UNIT), _MAX_SAMPLES)
    logarithms = np.linspace(lowest, highest, count)[:, None]
    exponents = sizes + logarithms * powers
    angles = np.linspace(0, np.pi, _RAYS if within is None else 2)
    with np.errstate(all="ignore"):
        terms = np.exp(exponents - exponents.max(axis=1, keepdims=True))
        phases = [np.exp(1j * np.outer(powers, angles + side / degree)) for side in (-1, 1)]
        values = [abs(np.einsum("sk,ka->sa", terms * signs, phase)) for phase in phases]
        ratios = terms.sum(axis=1, keepdims=True) / np.maximum(*values)
        if within is not None:
            points = np.exp(logarithms) * [1, -1]
            ratios = ratios[(within.low <= points) & (points <= within.high)]
    return float(ratios.max(initial=1))
