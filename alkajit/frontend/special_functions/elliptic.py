"""Elliptic integrals, and Lambert's W."""

from ...ir import Op
from ...ir.ranges import Range
from ..rows import Function, direct

ROWS: dict[str, Function] = {"elliptic_k": direct(Op.ELLIPTIC_K, real_on=Range(high=1))}
