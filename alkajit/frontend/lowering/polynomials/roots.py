"""Finds the roots of a polynomial with integer coefficients, to more than float64's precision.

The method is Bini and Robol's (2014). The polynomial's values at as many points ("nodes") as it has roots
define a secular equation, which is better conditioned the nearer the nodes are to the roots. Aberth's method
solves that equation in float64, and its solutions are the next nodes. Only the values need long integers.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from numpy.typing import NDArray
from sympy.polys.galoistools import gf_sqf_p

from alkajit.frontend.reading.sympy_dag import placeholder

Coefficients = tuple[int, ...]  # from the constant term up
_Points = NDArray[np.complex128]

_NODE_BITS, _ROOT_BITS = 52, 80  # relative to the modulus
_MAX_MAGNITUDE = 900
_CONVERGED = 2.0**-44
_MAX_ITERATIONS = 200  # of Aberth's method, on one secular equation
_PRIME = 2**31 - 1


class Root(NamedTuple):
    """A polynomial's real root, or a pair of conjugate roots, given by the one with im > 0."""

    re: Fraction
    im: Fraction
    multiplicity: int


@functools.lru_cache(maxsize=256)
def roots_of(coefficients: Coefficients) -> tuple[Root, ...] | None:
    """Find a polynomial's roots, or None if the search fails. The end coefficients must not be 0."""
    found = []
    for factor, multiplicity in _square_free(coefficients):
        with np.errstate(all="ignore"):
            roots = _simple_roots(factor)
        if roots is None:
            return None
        found += [Root(*root, multiplicity) for root in roots]
    return tuple(sorted(found))


def rounded(value: Fraction, exponent: int) -> Fraction:
    """Round to the nearest multiple of 2**exponent."""
    unit = Fraction(2) ** exponent
    return round(value / unit) * unit


def _square_free(coefficients: Coefficients) -> list[tuple[Coefficients, int]]:
    """Split a polynomial into square-free factors, with their multiplicities."""
    # Most have no multiple root, which is much quicker to show modulo a prime.
    if coefficients[-1] % _PRIME and gf_sqf_p([c % _PRIME for c in coefficients[::-1]], _PRIME, sp.ZZ):
        return [(coefficients, 1)] if len(coefficients) > 1 else []
    _, factors = sp.Poly(coefficients[::-1], placeholder("x")).sqf_list()
    return [(tuple(map(int, factor.all_coeffs()[::-1])), count) for factor, count in factors]


def _simple_roots(coefficients: Coefficients) -> list[tuple[Fraction, Fraction]] | None:
    nodes, value_at = _first_nodes(coefficients), functools.cache(functools.partial(_value, coefficients))
    # A cluster of m roots is approached by about 50/m bits at a time.
    for _ in range(20 + 2 * len(coefficients)):
        if not (abs(np.log2(abs(nodes))) < _MAX_MAGNITUDE).all():
            break
        nodes = _distinct(nodes)
        weights = _weights(nodes, [value_at(node) for node in nodes.tolist()])
        offsets = _solve_secular(nodes, weights)
        if (abs(weights) <= _CONVERGED * abs(nodes)).all() and np.isfinite(offsets).all():
            return _paired(nodes, offsets, 4 * len(nodes) * abs(weights))
        nodes = nodes + offsets
    return None


def _first_nodes(coefficients: Coefficients) -> _Points:
    """Choose starting points, on the circles that the Newton polygon gives."""
    hull: list[tuple[int, float]] = []
    for k, size in ((k, math.log(abs(c))) for k, c in enumerate(coefficients) if c):
        while len(hull) > 1:
            (i, first), (j, second) = hull[-2:]
            if (second - first) * (k - i) > (size - first) * (j - i):
                break
            hull.pop()
        hull.append((k, size))
    circles = [
        np.exp((first - second + 2j * np.pi * np.arange(j - i)) / (j - i) + 1j * (0.7 + 2.4 * i))
        for (i, first), (j, second) in itertools.pairwise(hull)
    ]
    return np.concatenate(circles)


def _distinct(nodes: _Points) -> _Points:
    """Round the approximate roots to `_NODE_BITS` bits, and move apart those that coincide."""
    units = np.ldexp(1.0, np.frexp(abs(nodes))[1] - _NODE_BITS)
    taken: dict[complex, None] = {}
    for node, unit in zip((np.round(nodes / units) * units).tolist(), units.tolist(), strict=True):
        while node in taken:
            node += complex(2 * unit, 4 * unit)
        taken[node] = None
    return np.array(list(taken))


def _value(coefficients: Coefficients, node: complex) -> tuple[complex, int]:
    """Evaluate the polynomial, made monic, at `node` in exact integers. Return (mantissa, exponent)."""
    shift = max(_NODE_BITS + 1 - math.frexp(abs(node))[1], 0)
    a, b = (int(math.ldexp(part, shift)) for part in (node.real, node.imag))
    re = im = 0
    for step, coefficient in enumerate(reversed(coefficients)):
        re, im = re * a - im * b + (coefficient << step * shift), re * b + im * a
    if not (top := max(re.bit_length(), im.bit_length())):
        return 0j, 0
    bottom = coefficients[-1].bit_length()
    mantissa = complex(re / (1 << top), im / (1 << top)) / (coefficients[-1] / (1 << bottom))
    return mantissa, top - bottom - shift * (len(coefficients) - 1)


def _weights(nodes: _Points, values: Sequence[tuple[complex, int]]) -> _Points:
    """Compute the Weierstrass corrections, p(z_i) / prod(z_i - z_j for j != i), where z are the `nodes`."""
    distances = nodes[:, None] - nodes
    np.fill_diagonal(distances, 1)
    scales = np.round(np.log2(abs(distances)))
    mantissas, exponents = map(np.array, zip(*values, strict=True))
    products = (distances * np.exp2(-scales)).prod(axis=1)
    return np.asarray(mantissas / products * np.exp2(exponents - scales.sum(axis=1)))


def _solve_secular(nodes: _Points, weights: _Points) -> _Points:
    """Solve 1 + sum(weights / (z - nodes)) = 0, and return each solution as its offset from one node."""
    distances = nodes[:, None] - nodes
    np.fill_diagonal(distances, np.inf)
    offsets, active = np.zeros_like(nodes), np.arange(len(nodes))
    for _ in range(_MAX_ITERATIONS):
        # Each equation is multiplied by its own offset, which removes the pole beside its solution.
        own, apart = offsets[active], distances[active] + offsets[active, None]
        inverses = 1 / apart
        terms = weights * inverses
        others = 1 + terms.sum(axis=1)
        residual = own * others + weights[active]
        noise = 2.0**-50 * (abs(own) * (1 + abs(terms).sum(axis=1)) + abs(weights[active]))
        derivative = others - own * (terms * inverses).sum(axis=1)
        steps = 1 / (derivative / residual + (inverses - 1 / (apart - offsets)).sum(axis=1))
        moves = (abs(residual) > noise) & np.isfinite(steps)
        if not len(active := active[moves]):
            break
        offsets[active] -= steps[moves]
    return offsets


def _paired(nodes: _Points, offsets: _Points, errors: NDArray[Any]) -> list[tuple[Fraction, Fraction]]:
    """Return the real roots and one of each conjugate pair. An imaginary part within `errors` counts as 0."""
    heights = (nodes + offsets).imag
    heights[abs(heights) <= errors] *= 0
    pairs = min(np.count_nonzero(heights > 0), np.count_nonzero(heights < 0))
    order = np.argsort(heights / abs(nodes))[pairs:]
    found = []
    for rank, (node, offset) in enumerate(zip(nodes[order][::-1], offsets[order][::-1], strict=True)):
        exponent = math.frexp(abs(node))[1] - _ROOT_BITS
        re = rounded(Fraction(node.real) + Fraction(offset.real), exponent)
        im = rounded(Fraction(node.imag) + Fraction(offset.imag), exponent)
        found.append((re, im if rank < pairs else Fraction(0)))
    return found
