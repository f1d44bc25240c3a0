"""Evaluates the polynomials whose terms cancel, as those of `legendre(50, x)` do, from their roots."""

from .rules import RULES

__all__ = ["RULES"]
