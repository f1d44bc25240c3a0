"""Equality saturation, on the CPU or a GPU. The names in `__all__` are public; the modules are private."""

from .engine import Stop
from .public import ASSOCIATIVITY, EGraph, Rule

__all__ = ["ASSOCIATIVITY", "EGraph", "Rule", "Stop"]
