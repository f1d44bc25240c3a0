"""The gamma function's kin, and zeta functions."""

from ..rows import Function

ROWS: dict[str, Function] = {}
