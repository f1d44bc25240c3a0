"""Finds the signature of the kernel that a layout needs, and the packer of its argument buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alkajit.codegen.abi import ArgumentPacker, ArrayType, ReductionType, Signature
from alkajit.ir.routine import Result
from alkajit.runtime.layout import Layout, collapse, spacing_of
from .operands import Operand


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
            is_uniform=not any(strides),
            is_table_contiguous=bool(view.indexed_axes) and view.indexed_axes[-1][1] == view.dtype.itemsize,
        )
        for view, strides in zip(arrays, layout.strides, strict=True)
    )
    types = tuple(operand.view and next(kinds) for operand in operands)
    doubles = tuple(place for place, operand in enumerate(operands) if operand.is_double)
    signature = Signature(dtype, len(layout.extents), types, results, reduction, double_operands=doubles)
    return signature, ArgumentPacker(signature, *layout, [view.indexed_axes for view in arrays])


def layout_of(operands: Sequence[Operand], shape: tuple[int, ...]) -> Layout:
    return collapse(shape, [operand.view for operand in operands if operand.view])
