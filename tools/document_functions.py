"""Measure each function's error on the CPU, and write docs/functions.md.

python -m tools.document_functions
"""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from reference import CASES, FAMILIES
from reference.case import BOUNDS

POINTS, SEED = 40, 1  # points for each region, with a seed that the tests do not use
INTRODUCTION = f"""# Functions

<!-- Written by `python -m tools.document_functions`. -->

Every numeric function, with SymPy's conventions, on the CPU and on a GPU. Outside its domain a function is
NaN, and at a pole or an infinity it is the limit. [Expressions](expressions.md#functions) has more rules.

The errors are the largest against mpmath on the CPU, at {POINTS} random points in each region of a function:
ordinary, tiny, huge and negative arguments, and those near an edge. At other points, the tests hold both
targets to {BOUNDS["float64"]:g} in float64 and {BOUNDS["float32"]:g} in float32, unless a note says more.

An error is relative to |f| + Σ |∂f/∂x| (min(|x|, 1) + |x|/100), over the arguments that are not integers. So
near a zero it is relative to the local amplitude, and it allows for a few roundings of a large argument.
"""


def row(number: int) -> str:
    case = CASES[number]
    errors = [
        f"{case.errors('cpu', dtype, POINTS, SEED)[1].max():.0e}".replace("0e+00", "0") for dtype in BOUNDS
    ]
    note = case.reason and f"{case.slack:g} times the bound: {case.reason}"
    cells = f"`{case}`", case.domain, *errors, note
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        rows = iter(list(pool.map(row, range(len(CASES)))))
    lines = [INTRODUCTION]
    for title, family in FAMILIES.items():
        lines += [
            f"## {title}\n",
            "| Function | Domain | float64 | float32 | Note |",
            "|---|---|---|---|---|",
        ]
        lines += [*(next(rows) for _ in family), ""]
    (Path(__file__).parents[1] / "docs" / "functions.md").write_text("\n".join(lines), encoding="utf-8")
