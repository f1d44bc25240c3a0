"""Tells the interpreter where in the argument buffer each array's address and strides are."""

import functools
from array import array
from typing import NamedTuple

import numpy as np

from alkajit.codegen.abi import ELEMENTS_APART, ArrayType, Signature
from alkajit.codegen.elements import ELEMENT_DTYPES, LOW_WORDS
from alkajit.codegen.results import element_dtype
from alkajit.ir.routine import Element

# The dtypes that a load converts. Only a GPU reads the last.
ELEMENTS = (*sorted(ELEMENT_DTYPES, key=str), *LOW_WORDS.values(), np.dtype(np.float16))
STEP_IN_BUFFER = -(2**31)
_ELEMENT_NUMBERS = {dtype: number for number, dtype in enumerate(ELEMENTS)}


class Access(NamedTuple):
    """How to find a point's element of an operand, or the place of one output. Each field is an int32."""

    address_slot: int
    element: int  # an operand's place in ELEMENTS
    strides_slot: int  # the first of the strides along all axes but the last
    step: int  # the stride along the last axis, or STEP_IN_BUFFER if it follows the others
    axes_slot: int  # the first of the pairs of an indexed axis's extent and stride
    axes: int  # how many there are. With none, a result's entries are a step for each point apart.
    entry: int  # of a result, counted in C order
    offset: int  # in bytes, of an imaginary part


_SCALAR = (0,) * len(Access._fields)


def accesses(signature: Signature) -> bytes:
    """List the fields of an `Access` for each operand of an elementwise kernel, and then for each output."""
    rank, words = signature.rank, list[int]()
    slot, starts = signature.call_slots + rank, list[int]()

    def layout(type: ArrayType) -> tuple[int, int, int, int]:
        nonlocal slot
        starts.append(slot)
        apart, axes_slot = ELEMENTS_APART.get(type.spacing), slot + type.stride_slots(rank)
        slot = axes_slot + 2 * type.indexed_axes
        step = STEP_IN_BUFFER if apart is None else apart * type.dtype.itemsize
        return starts[-1 if type.strides_of is None else type.strides_of], step, axes_slot, type.indexed_axes

    for place, operand in enumerate(signature.operands):
        words += (place, _ELEMENT_NUMBERS[operand.dtype], *layout(operand), 0, 0) if operand else _SCALAR
    first, strided = len(signature.operands), signature.strided_results
    for number, result in enumerate(signature.results):
        size = element_dtype(result, signature.dtype).itemsize
        fields = first + number, 0, *(layout(strided[number]) if strided else (0, size, 0, 0))
        offsets = (0, size // 2) if result.element is Element.COMPLEX else (0,)
        for entry in result.computed:
            for offset in offsets:
                words += (*fields, entry, offset)
    return array("i", words).tobytes()


# Most small formulas have one of a few signatures.
remembered_accesses = functools.lru_cache(maxsize=32)(accesses)
