"""Calls that repeat an earlier one's types, shapes and strides, and so need no reading and no checks.

A glance at a value gives a key that tells all that the earlier call looked at, and the value's word.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.runtime.values import address_of

Glance = Callable[[Any], tuple[object, Any]]
# Takes all the values and arrays given, those of `out`, the words of them all, and `stream`. None declines.
Shortcut = Callable[[Sequence[Any], list[Any] | None, list[Any], Any], list[Any] | None]

_INTEGERS = (int, bool, np.int64, np.int32)
_REALS = (np.float64, np.float32)
_COMPLEX = (complex, np.complex128, np.complex64)


def _glance_at_integer(value: Any) -> tuple[object, int]:
    float(value)  # which raises for one that is out of range
    return type(value), int(value)


SCALAR_GLANCES: dict[type, Glance] = {
    **dict.fromkeys(_INTEGERS, _glance_at_integer),
    **dict.fromkeys(_REALS, lambda value: (type(value), float(value))),
    **dict.fromkeys(_COMPLEX, lambda value: (type(value), complex(value))),
}


def glance_at_numpy(array: np.ndarray[Any, Any]) -> tuple[object, int]:
    return (array.dtype, array.shape, array.strides, array.flags.num), address_of(array)
