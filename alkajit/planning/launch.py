"""One kernel on one layout: from a call's words to a frame, and on to the kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import ArgumentPacker, ArrayType, ReductionType, Signature
from alkajit.ir.routine import Result
from alkajit.runtime.layout import Layout, collapse, spacing_of
from alkajit.runtime.target import Kernel, Launch, LaunchArgs
from .operands import View


class Operand(NamedTuple):
    arg_index: int
    adjust: Callable[[Any], float] | None  # gives an entry's address, or a part of a scalar
    view: View | None = None  # None for a scalar
    integer_bits: int = 0  # of the largest size, if it is an integer
    is_double: bool = False  # whether a float32 kernel takes it in float64

    def read(self, args: LaunchArgs) -> Any:
        return self.adjust(args[self.arg_index]) if self.adjust else args[self.arg_index]


def reader(operands: Sequence[Operand]) -> Callable[[LaunchArgs], list[Any]]:
    """What reads them all from a call's words."""
    if any(operand.adjust for operand in operands):
        return lambda args: [operand.read(args) for operand in operands]
    numbers = [operand.arg_index for operand in operands]
    return lambda args: [args[number] for number in numbers]


def describe(
    operands: Sequence[Operand],
    layout: Layout,
    results: tuple[Result, ...],
    dtype: np.dtype[Any],
    reduction: ReductionType | None = None,
) -> tuple[Signature, ArgumentPacker]:
    arrays = [operand.view for operand in operands if operand.view]
    kinds = (
        ArrayType(
            view.dtype,
            spacing_of(view, strides),
            len(view.indexed_axes),
            not reduction and strides[-2:-1] == [0],
        )
        for view, strides in zip(arrays, layout.strides, strict=True)
    )
    types = tuple(operand.view and next(kinds) for operand in operands)
    doubles = tuple(place for place, operand in enumerate(operands) if operand.is_double)
    signature = Signature(dtype, len(layout.extents), types, results, reduction, double_operands=doubles)
    return signature, ArgumentPacker(signature, *layout, [view.indexed_axes for view in arrays])


def signature_of(
    operands: Sequence[Operand], results: tuple[Result, ...], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Signature:
    return describe(operands, _layout(operands, shape), results, dtype)[0]


def _layout(operands: Sequence[Operand], shape: tuple[int, ...]) -> Layout:
    return collapse(shape, [operand.view for operand in operands if operand.view])


def bind_launch(
    kernel_for: Callable[[Signature], Kernel],
    operands: Sequence[Operand],
    results: tuple[Result, ...],
    first_result: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> Launch:
    """The results' addresses are the words from `first_result` on."""
    points = math.prod(shape)
    if not points or not any(result.entries for result in results):
        return lambda *_: None
    signature, packer = describe(operands, _layout(operands, shape), results, dtype)
    result_words = range(first_result, first_result + len(results))
    if not any(operand.adjust for operand in operands):
        return kernel_for(signature)(
            packer, [*(operand.arg_index for operand in operands), *result_words], points
        )
    launch, read = kernel_for(signature)(packer, range(len(packer.slots)), points), reader(operands)

    def with_adjusted_words(args: LaunchArgs, stream: int, trip_count: float = 1) -> None:
        launch(read(args) + args[result_words.start : result_words.stop], stream, trip_count)

    return with_adjusted_words
