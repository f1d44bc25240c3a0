"""Loads the pickle of a compiled function. docs/pickling.md specifies the formats.

Pickles refer to `alkajit._stored.load`, so that name must stay, and must read every format ever released.
"""

import math
from collections.abc import Mapping
from typing import Any

from .api.compile_cuda import kernel_of
from .api.lambdify import CompiledFunction
from .api.pickling import NEWEST, WITH_GRADIENT, WITH_MATRICES
from .dispatch.flat_function import FlatFunction
from .errors import AlkajitError, ArgumentValueError, UnsupportedError
from .frontend.formula import Formula
from .frontend.jacobians import Jacobian
from .frontend.serialize.formula_state import read_formula
from .frontend.transforms import Block, Gradient, Transform
from .integrations.registry import call_wrapped
from .runtime.options import Options


def load(version: object = None, *contents: Any) -> Any:
    if type(version) is not int or not 0 < version <= NEWEST:
        raise UnsupportedError(
            f"the function was stored in format {version!r}, and this alkajit reads formats up to {NEWEST}",
            "Upgrade alkajit, or compile the expression again.",
        )
    try:
        return _rebuilt(version, *contents)
    except (AlkajitError, MemoryError):
        raise
    except Exception as error:  # SymPy raises all kinds for a node with the wrong operands
        cause = f"it lacks {error}" if isinstance(error, KeyError) else f"{type(error).__name__}: {error}"
        raise ArgumentValueError(
            f"the stored function is malformed ({cause})", "Compile the expression again, and store that."
        ) from error


def _rebuilt(version: int, state: Mapping[str, Any]) -> Any:
    formula = read_formula(state)
    match state["maker"]:
        case "compile_cuda":
            return kernel_of(formula, **state["options"])
        case "lambdify":
            transforms: list[Transform] = []
            if version == WITH_GRADIENT or (version == WITH_MATRICES and "wrt" in state):
                transforms.append(_read_gradient(state, formula))
            if version == WITH_MATRICES:
                transforms += [_read_matrix(formula, *fields) for fields in state["matrices"]]
            function = CompiledFunction(
                FlatFunction.of(formula, _read_options(state["options"]), call_wrapped, tuple(transforms))
            )
            function.__name__, function.__doc__ = state["name"], state["doc"]
            return function
    raise ValueError(f"the maker {state['maker']!r} is unknown")


def _read_gradient(state: Mapping[str, Any], formula: Formula) -> Gradient:
    blocks = tuple(Block(*block) for block in state["wrt"])
    for block in blocks:
        is_whole = (block.table, block.shape) in state["extents"]
        if not (is_whole or len(block.variables) == math.prod(block.shape)) or not _are_arguments(
            block.variables, formula
        ):
            raise ValueError("the variables of a derivative fit neither its shape nor the arguments")
    return Gradient(blocks, state["extents"])


def _read_matrix(formula: Formula, order: int, variables: Any, extents: Any, pattern: Any) -> Jacobian:
    if order not in (1, 2) or not _are_arguments(variables, formula):
        raise ValueError("a derivative has an unknown order, or variables that are no arguments")
    if not all(row >= 0 and 0 <= column < len(variables) for row, column in pattern or ()):
        raise ValueError("a sparse derivative has entries outside its matrix")
    return Jacobian(order, variables, extents, pattern is not None, pattern)


def _are_arguments(variables: Any, formula: Formula) -> bool:
    return all(number in range(len(formula.arguments.names)) for number, _ in variables)


def _read_options(stored: Mapping[str, Any]) -> Options:
    return Options.read(*(stored[name] for name in Options._fields))
