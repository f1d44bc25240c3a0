"""Reads `wrt`: the arguments, and entries of arguments, with respect to which a gradient is taken."""

import math
from typing import Any

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement
from sympy.tensor.array.expressions.array_expressions import ArrayElement

from alkajit.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ShapeError,
    TableIndexError,
    UnboundSymbolError,
    UnsupportedError,
)
from alkajit.support.limits import NESTING
from .lowering.inputs import Inputs, declared_extents
from .reading.arguments import Arguments, is_group
from .reading.sympy_dag import described
from .transforms import MAX_TESTED_ENTRIES, Block, Gradient


def read_gradient(wrt: Any, inputs: Inputs) -> Gradient:
    """Build the `Gradient` transform for `wrt`, with one derivative array per top-level member of `wrt`."""
    pinned: dict[int, tuple[int, ...]] = {}

    def read(item: Any, depth: int) -> Block:
        NESTING.check(depth, "wrt")
        if is_group(item):
            members = [read(member, depth + 1) for member in _members(item)]
            if len(shapes := {member.shape for member in members} or {()}) > 1:
                raise ShapeError("a group in wrt has members of several shapes", "List them one by one.")
            outer = tuple(map(int, item.shape)) if isinstance(item, sp.MatrixBase) else (len(members),)
            return Block(outer + shapes.pop(), tuple(pair for member in members for pair in member.variables))
        if (argument := _find(item, inputs)) is None:
            return _entry(item, inputs)
        if argument not in inputs.tables:
            return Block((), ((argument, ()),))
        shape = pinned[argument] = _declared_shape(inputs.arguments, argument)
        whole = Block(shape, ((argument, ()),))
        return whole if depth == 1 and math.prod(shape) > MAX_TESTED_ENTRIES else whole.by_entries(argument)

    blocks = tuple(read(item, 1) for item in (_members(wrt) if is_group(wrt) else [wrt]))
    return Gradient(blocks, tuple(pinned.items()))


def _members(group: Any) -> Any:
    if isinstance(group, set | frozenset):
        raise ArgumentTypeError("wrt is a set, which has no order", "Pass a list.")
    return group


def _find(item: Any, inputs: Inputs) -> int | None:
    if isinstance(item, str):
        if (names := inputs.arguments.names).count(item) > 1:
            raise ArgumentValueError(
                f"{item} is the name of several arguments", "List the symbols themselves."
            )
        return names.index(item) if item in names else None
    if not isinstance(item, sp.Basic):
        raise ArgumentTypeError(f"an item of wrt is of type {type(item).__name__}", "Pass a list of symbols.")
    return inputs.find(item)


def _entry(item: Any, inputs: Inputs) -> Block:
    is_entry = isinstance(item, sp.Indexed | MatrixElement | ArrayElement)
    if not is_entry or (argument := inputs.find(item.args[0])) is None:
        name = item if isinstance(item, str) else described(item)
        raise UnboundSymbolError(
            f"{name}, in wrt, is not among the arguments",
            "An argument has that name, but is another symbol: give both the same assumptions."
            if name in inputs.arguments.names
            else "Differentiate by arguments, or by their entries.",
        )
    indices = item.indices if isinstance(item, ArrayElement) else item.args[1:]
    if not all(isinstance(index, sp.Integer) for index in indices):
        raise UnsupportedError(f"{described(item)}, in wrt, is no fixed entry", "Give it integer indices.")
    for index, extent in zip(indices, inputs.tables.get(argument) or (), strict=False):
        if extent is not None and not -extent <= index < extent:
            raise TableIndexError(
                f"{described(item)}, in wrt, lies outside its matrix", "Indices start at 0."
            )
    return Block((), ((argument, tuple(map(int, indices))),))


def _declared_shape(arguments: Arguments, argument: int) -> tuple[int, ...]:
    symbol, name = arguments.symbols[argument], arguments.names[argument]
    extents = declared_extents(symbol) if getattr(symbol, "shape", None) else (None,)
    if None in extents:
        raise UnsupportedError(
            f"the derivative by {name} as a whole needs its shape",
            f"Declare one, as in IndexedBase({name!r}, shape=(8,)), or list its entries.",
        )
    return tuple(extent or 0 for extent in extents)
