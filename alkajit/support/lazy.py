"""Imports a package's public names at their first use."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import locks


def attributes(
    package: str, names_by_module: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package that imports each of these names at its first use."""
    namespace = vars(sys.modules[package])
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with locks.IMPORT:
            namespace[name] = getattr(importlib.import_module(modules[name], package), name)
        return namespace[name]

    def listed() -> list[str]:
        return [*namespace["__all__"], *(name for name in namespace if name.startswith("__"))]

    return get, listed
