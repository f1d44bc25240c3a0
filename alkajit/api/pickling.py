"""Writes the pickle of a compiled function. docs/pickling.md specifies the formats."""

from collections.abc import Mapping
from typing import Any

from alkajit.frontend.formula import Formula
from alkajit.frontend.serialize.formula_state import state_of
from alkajit.support import locks

PLAIN, WITH_GRADIENT = 1, 2
NEWEST = WITH_GRADIENT


def reduced(
    maker: str, formula: Formula, options: Mapping[str, Any], gradient: Any = None, /, **labels: Any
) -> tuple[Any, ...]:
    """Build a compiled function's `__reduce__` value. `maker` names the public function that made it."""
    with locks.IMPORT:  # the loader imports the classes that call this
        from alkajit._stored import load

    state = {"maker": maker, "options": dict(options), **labels, **state_of(formula)}
    if gradient is None:  # which earlier releases can read too
        return load, (PLAIN, state)
    wrt = {"wrt": list(map(tuple, gradient.blocks)), "extents": gradient.extents}
    return load, (WITH_GRADIENT, state | wrt)
