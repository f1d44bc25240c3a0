"""Fits the polynomials of alkajit/codegen/math/elementary.py.

python tools/fit_coefficients.py > alkajit/codegen/math/coefficients.py
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpmath import mp

mp.prec = 300
DIGITS = {"double": 53, "float": 24}
POINTS = 120  # an even number, so that none is 0
REWEIGHTINGS = 12
MARGIN = 1.01  # a rounded quotient can leave a remainder just outside its interval


class Fit(NamedTuple):
    """The polynomial P for which `function(x)` is `known(x) + factor(x) * P(x**power)`."""

    formula: str
    function: Callable[[Any], Any]
    known: Callable[[Any], Any]
    factor: Callable[[Any], Any]
    power: int
    radius: Any  # the largest |x|
    terms: dict[str, int]


FITS = {
    "SIN": Fit(
        "sin(x) = x + x**3 P(x**2)",
        mp.sin,
        lambda x: x,
        lambda x: x**3,
        2,
        mp.pi / 4,
        {"double": 6, "float": 3},
    ),
    "COS": Fit(
        "cos(x) = 1 - x**2 / 2 + x**4 P(x**2)",
        mp.cos,
        lambda x: 1 - x**2 / 2,
        lambda x: x**4,
        2,
        mp.pi / 4,
        {"double": 6, "float": 3},
    ),
    "EXP": Fit(
        "exp(x) = 1 + x + x**2 P(x)",
        mp.exp,
        lambda x: 1 + x,
        lambda x: x**2,
        1,
        mp.ln2 / 2,
        {"double": 10, "float": 5},
    ),
    "ATANH": Fit(
        "2 atanh(x) = 2 x + x**3 P(x**2)",
        lambda x: 2 * mp.atanh(x),
        lambda x: 2 * x,
        lambda x: x**3,
        2,
        (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1),
        {"double": 7, "float": 3},
    ),
}


def solve(fit: Fit, element: str) -> tuple[list[float], Any]:
    """The rounded coefficients and the largest relative error. Each rounding is absorbed by a refit."""
    points = [MARGIN * fit.radius * mp.cospi(mp.mpf(2 * k + 1) / (2 * POINTS)) for k in range(POINTS)]
    rows = [
        [fit.factor(x) * x ** (fit.power * k) / fit.function(x) for k in range(fit.terms[element])]
        for x in points
    ]
    errors = [1 - fit.known(x) / fit.function(x) for x in points]
    coefficients = []
    while rows[0]:
        exact = minimax(rows, errors)[0]
        with mp.workprec(DIGITS[element]):
            coefficients.append(float(+exact))
        errors = [error - coefficients[-1] * row.pop(0) for error, row in zip(errors, rows, strict=True)]
    return coefficients, max(map(abs, errors))


def minimax(rows: list[list[Any]], targets: list[Any]) -> Any:
    """Lawson's iteration: least squares, with ever more weight where the error is large."""
    columns, weights = list(zip(*rows, strict=True)), [1] * len(rows)
    for _ in range(REWEIGHTINGS):
        weighted = [[w * entry for w, entry in zip(weights, column, strict=True)] for column in columns]
        normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in weighted])
        solution = mp.lu_solve(normal, [mp.fdot(a, targets) for a in weighted])
        errors = [abs(mp.fdot(row, solution) - target) for row, target in zip(rows, targets, strict=True)]
        largest = max(errors)
        weights = [w * error / largest for w, error in zip(weights, errors, strict=True)]
    return solution


if __name__ == "__main__":
    print('"""Written by tools/fit_coefficients.py. Each polynomial begins with its constant term."""')
    for name, fit in FITS.items():
        print(f"\n# {fit.formula}\n{name} = {{")
        for element, digits in DIGITS.items():
            coefficients, error = solve(fit, element)
            print(f'    "{element}": (  # within {float(error * 2**digits):.2g} ulp')
            print("".join(f"        {coefficient!r},\n" for coefficient in coefficients) + "    ),")
        print("}")
