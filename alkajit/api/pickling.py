"""Writes the pickle of a compiled function. docs/pickling.md specifies the formats."""

from collections.abc import Mapping
from typing import Any

from alkajit.frontend.formula import Formula
from alkajit.frontend.serialize.formula_state import state_of
from alkajit.frontend.transforms import Gradient
from alkajit.support import locks

PLAIN, WITH_GRADIENT, WITH_MATRICES = 1, 2, 3
NEWEST = WITH_MATRICES


def reduced(
    maker: str, formula: Formula, options: Mapping[str, Any], /, *transforms: Any, **labels: Any
) -> tuple[Any, ...]:
    """Build a compiled function's `__reduce__` value. `maker` names the public function that made it."""
    with locks.IMPORT:  # the loader imports the classes that call this
        from alkajit._stored import load

    state = {"maker": maker, "options": dict(options), **labels, **state_of(formula)}
    # The lowest format that holds it, which earlier releases may read too.
    version, matrices = PLAIN, transforms
    if transforms and isinstance(gradient := transforms[0], Gradient):
        version, matrices = WITH_GRADIENT, transforms[1:]
        state |= {"wrt": list(map(tuple, gradient.blocks)), "extents": gradient.extents}
    if matrices or (version == WITH_GRADIENT and gradient.has_whole_tables):
        version = WITH_MATRICES
        state["matrices"] = [(one.order, one.variables, one.extents, one.pattern) for one in matrices]
    return load, (version, state)
