"""Equality saturation, on the CPU or a GPU. The names in `__all__` are public; the modules are private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .public import ASSOCIATIVITY, EGraph, Rule, Stop

__all__ = ["ASSOCIATIVITY", "EGraph", "Rule", "Stop"]


def __getattr__(name: str) -> Any:
    """So that `import alkajit` does not load the engine."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".public", __name__), name)


def __dir__() -> list[str]:
    return __all__
