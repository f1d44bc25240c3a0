"""Equality saturation, on the CPU or a GPU. The names in `__all__` are public; the modules are private."""

from typing import TYPE_CHECKING

from alkajit.support import lazy

__all__ = ["ASSOCIATIVITY", "EGraph", "Rule", "Stop"]

if TYPE_CHECKING:
    from .public import ASSOCIATIVITY, EGraph, Rule
    from .snapshot import Stop
else:
    __getattr__, __dir__ = lazy.attributes(
        __name__, {".snapshot": ["Stop"], ".public": ["ASSOCIATIVITY", "EGraph", "Rule"]}
    )
