"""Fits the tables and polynomials of alkajit/codegen/cpu/avx512.py.

python -m tools.fit_tables
"""

import json
from pathlib import Path
from typing import Any

from mpmath import mp

from .fit_coefficients import DIGITS, Fit, solve

ENTRIES = 16
LOG_STEPS = 20  # in a unit, so that the significands from 3/4 to 3/2 reach each entry
ERF_STEP = {"double": 25 / 64, "float": 17 / 64}  # erf rounds to 1 within the last interval
ERF_TERMS = {"double": 13, "float": 7}
EXPONENT_BITS = {"double": 11, "float": 8}


def _terms(double: int, single: int) -> dict[str, int]:
    return {"double": double, "float": single}


_ANGLE, _POWER, _RATIO = mp.pi / ENTRIES, mp.ln2 / (2 * ENTRIES), 1 / mp.mpf(30)
FITS = {
    "sin": Fit("x + x**3 P(x**2)", mp.sin, lambda x: x, lambda x: x**3, 2, _ANGLE, _terms(4, 2)),
    "cos": Fit("1 + x**2 P(x**2)", mp.cos, lambda x: 1, lambda x: x**2, 2, _ANGLE, _terms(5, 2)),
    "exp": Fit("1 + x + x**2 P(x)", mp.exp, lambda x: 1 + x, lambda x: x**2, 1, _POWER, _terms(5, 3)),
    "expm1": Fit("x + x**2 P(x)", mp.expm1, lambda x: x, lambda x: x**2, 1, _POWER, _terms(6, 3)),
    "log1p": Fit("x + x**2 P(x)", mp.log1p, lambda x: x, lambda x: x**2, 1, _RATIO, _terms(8, 4)),
    "long_log1p": Fit(
        "x - x**2 / 2 + x**3 P(x)", mp.log1p, lambda x: x - x**2 / 2, lambda x: x**3, 1, _RATIO, _terms(9, 4)
    ),
}


def tables(element: str) -> dict[str, Any]:
    def rounded(value: Any) -> float:
        with mp.workprec(DIGITS[element]):
            return float(+value)

    def in_two(value: Any) -> tuple[float, float]:
        """Split a logarithm, so that the first part stays exact in a sum with any multiple of log(2)'s."""
        unit = mp.ldexp(1, EXPONENT_BITS[element] - DIGITS[element])
        high = mp.floor(value / unit) * unit  # both parts of log(2) are positive, so infinities agree
        return float(high), rounded(value - high)

    powers = [mp.power(2, mp.mpf(k) / ENTRIES) for k in range(ENTRIES)]
    steps = sorted(range(LOG_STEPS * 3 // 4, LOG_STEPS * 3 // 2 + 1), key=lambda k: k % ENTRIES)
    inverses = [rounded(mp.mpf(LOG_STEPS) / k) for k in steps]
    log_highs, log_lows = zip(*(in_two(-mp.log(inverse)) for inverse in inverses), strict=True)
    erf_columns = zip(*(erf_near(k, element) for k in range(ENTRIES)), strict=True)
    return {
        "sines": [rounded(mp.sinpi(mp.mpf(2 * k) / ENTRIES)) or (0.0 if k else -0.0) for k in range(ENTRIES)],
        "powers": list(map(rounded, powers)),
        "power_errors": [rounded(power / rounded(power) - 1) for power in powers],
        "log_steps": LOG_STEPS,
        "inverses": inverses,
        "log_highs": log_highs,
        "log_lows": log_lows,
        "log_of_two": in_two(mp.ln2),
        "erf_step": ERF_STEP[element],
        "erf": [list(map(rounded, column)) for column in erf_columns],
    }


def erf_near(entry: int, element: str) -> list[Any]:
    """The polynomial in x for erf(entry * step + x), constant term first."""
    step, terms = mp.mpf(ERF_STEP[element]), ERF_TERMS[element]
    if not entry:
        return [
            mp.zero,
            *reversed(mp.chebyfit(lambda x: mp.erf(x + mp.eps) / (x + mp.eps), [0, step / 2], terms - 1)),
        ]
    return mp.chebyfit(lambda x: mp.erf(entry * step + x), [-step / 2, step / 2], terms)[::-1]


if __name__ == "__main__":
    sections = []
    for element, digits in DIGITS.items():
        found = tables(element)
        for name, fit in FITS.items():
            found[name], error = solve(fit, element)
            print(f"{element} {name}(x) = {fit.formula}, within {float(error * 2**digits):.2g} ulp")
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in found.items())
        sections.append(f'"{element}": {{\n{lines}\n}}')
    path = Path(__file__).parents[1] / "alkajit" / "codegen" / "cpu" / "avx512.json"
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")
