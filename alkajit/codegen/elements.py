"""The element types of input arrays, and their conversion to the precision of the arithmetic."""

from typing import Any

import numpy as np

from .llvm.values import Type, Value
from .llvm.writer import FunctionWriter

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # NumPy has none: the upper half of a float32
# For each 64-bit integer dtype, a pseudo-dtype that reads an element as its error of rounding to float64.
LOW_WORDS = {np.dtype(code): np.dtype([("low_word", code)]) for code in ("i8", "u8")}
_NUMPY_CODES = "f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "?"
# The dtypes that every target reads. A GPU also reads float16.
ELEMENT_DTYPES: frozenset[np.dtype[Any]] = frozenset([BFLOAT16, *map(np.dtype, _NUMPY_CODES)])


def convert(writer: FunctionWriter, value: Value, dtype: np.dtype[Any], precision: np.dtype[Any]) -> Value:
    """Convert a loaded element of `dtype` to a float of `precision`."""
    real = Type.of(precision, value.type.lanes)
    if dtype in LOW_WORDS.values():
        return writer.with_element(_low_word(writer, value, dtype[0]), real)
    if dtype == BFLOAT16:
        bits = writer.cast("zext", value, Type("i32", real.lanes))
        bits, dtype = writer.binary("shl", bits, 16), FLOAT32
        value = writer.cast("bitcast", bits, Type.of(dtype, real.lanes))
    if dtype.kind == "b":
        value = writer.less(value.type.constant(0), value)  # any byte but 0 is true
    if dtype.kind != "f":
        return writer.cast("sitofp" if dtype.kind == "i" else "uitofp", value, real)
    return writer.with_element(value, real)


def _low_word(writer: FunctionWriter, value: Value, dtype: np.dtype[Any]) -> Value:
    """Compute the rounding error of converting a 64-bit integer to float64, from its exact 32-bit halves."""
    upper, lower = (writer.binary("and", value, mask) for mask in (-(2**32), 2**32 - 1))
    rounded, upper, lower = (convert(writer, part, dtype, FLOAT64) for part in (value, upper, lower))
    return writer.binary("fadd", writer.binary("fsub", upper, rounded), lower)
