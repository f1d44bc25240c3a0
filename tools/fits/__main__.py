"""Writes alkajit/special/fits/FAMILY.json.

python -m tools.fits FAMILY...
"""

import importlib
import json
import sys
from pathlib import Path

from mpmath import mp

from . import solve

mp.prec = 200
for family in sys.argv[1:]:
    fits = importlib.import_module(f"{__package__}.{family}").FITS
    lines = [f"{json.dumps(name)}: {json.dumps(solve(fit))}" for name, fit in fits.items()]
    path = Path(__file__).parents[2] / "alkajit" / "special" / "fits" / f"{family}.json"
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
