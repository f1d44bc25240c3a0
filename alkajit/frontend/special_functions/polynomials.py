"""Polynomials of a degree given at the call, and spherical harmonics."""

from ..rows import Function

ROWS: dict[str, Function] = {}
