"""Incomplete functions, and integrals."""

from ..rows import Function

ROWS: dict[str, Function] = {}
