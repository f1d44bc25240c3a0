"""Bessel and Airy functions."""

from ..rows import Function

ROWS: dict[str, Function] = {}
