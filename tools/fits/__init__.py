"""Fits the polynomials of the special functions. Each file here has the `FITS` of one family."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpmath import mp

_BITS = {"float64": 53, "float32": 24}
_NODES = 48
_MIN_DROPPED = 6  # terms that must be dropped, to show that the series has converged


class Fit(NamedTuple):
    """A request for a polynomial approximation of a smooth function, which is never called at the ends.

    The polynomial is in powers of x - `center` (by default the middle), where it has no cancellation.
    """

    function: Callable[[Any], Any]
    low: float
    high: float
    center: float | None = None
    is_absolute: bool = False  # whether errors are relative to the function's largest value, or its least
    roundings: float = 1  # the truncation error allowed, in unit roundoffs of either precision
    tolerance: float = 0  # or this relative error, for a first guess


def solve(fit: Fit) -> dict[str, Any]:
    """Fit by a truncated Chebyshev series, and report the error after rounding the coefficients."""
    middle, radius = (mp.mpf(fit.low) + fit.high) / 2, (mp.mpf(fit.high) - fit.low) / 2
    center = float(middle if fit.center is None else fit.center)
    # A power of two is exact, and keeps float32's coefficients in range.
    scale = 1 if 1 / 4 <= radius <= 2 else 2.0 ** -int(mp.nint(mp.log(radius, 2)))
    angles = [mp.mpf(2 * node + 1) / (2 * _NODES) for node in range(_NODES)]
    values = [fit.function(middle + radius * mp.cospi(angle)) for angle in angles]
    series = [
        mp.fdot(values, [mp.cospi(k * angle) for angle in angles]) * (2 if k else 1) / _NODES
        for k in range(_NODES)
    ]
    size = (max if fit.is_absolute else min)(map(abs, values))
    found: dict[str, Any] = {"center": center, "scale": scale}
    for name, bits in _BITS.items():
        allowed = max(fit.roundings / 2**bits, fit.tolerance) * size
        terms = next(n for n in range(1, _NODES + 1) if mp.fsum(map(abs, series[n:])) <= allowed)
        if terms > _NODES - _MIN_DROPPED:
            raise ValueError("the series does not converge: split the interval, or take a singularity out")
        exact = _in_powers(series[:terms], (center - middle) / radius, 1 / (scale * radius))
        with mp.workprec(bits):
            found[name] = [float(+coefficient) for coefficient in exact]
        distances = ((middle + radius * mp.cospi(angle) - center) * scale for angle in angles)
        errors = (
            abs(mp.polyval(found[name][::-1], t) - value) for t, value in zip(distances, values, strict=True)
        )
        found[f"{name} roundings"] = round(float(max(errors) / size * 2**bits), 1)
    return found


def _in_powers(series: list[Any], offset: Any, gain: Any) -> list[Any]:
    """The coefficients of t in the sum of series[k] * T_k(offset + gain * t)."""
    previous, current, total = [offset, gain], [mp.one], [mp.zero] * len(series)  # T_-1 is T_1
    for weight in series:
        for power, coefficient in enumerate(current[: len(total)]):
            total[power] += weight * coefficient
        padded = ([*terms, 0, 0] for terms in ([0, *current], current, previous))
        upcoming = [2 * (gain * a + offset * b) - c for a, b, c in zip(*padded, strict=False)]
        previous, current = [*current, 0], upcoming[: len(current) + 1]
    return total
