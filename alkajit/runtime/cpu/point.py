"""The way from Python's floats to a kernel and back that runs no Python."""

import ctypes
from collections.abc import Callable

import numpy as np

from ...codegen import cpu_kernel, helpers
from ...codegen.frame import Signature
from ...ir.routine import Result
from ..values import FLOAT64
from ..variant import Variant
from .builtin import builtin
from .target import cpu_target

# Takes a value for each argument. It returns the results, or None unless the values are plain real numbers.
PointCall = Callable[..., list[np.float64] | None]

_MOST_WORDS = 4096  # they are on the stack
_TP_ALLOC = 47


def point_call(variant: Variant, arguments: int) -> PointCall | None:
    """None unless every result is one real number. Loops that a call must check rule it out too."""
    routine, inputs = variant.routine, variant.whole.program.inputs
    results = len(routine.results)
    if routine.probes or set(routine.results) != {Result()} or arguments + results > _MOST_WORDS:
        return None
    library = cpu_target().load(variant.whole, Signature(FLOAT64, 1, (None,) * len(inputs), routine.results))
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    words = [
        *(library.addresses[cpu_kernel.ENTRY], arguments, len(inputs), results, object.__basicsize__),
        *map(id, (float, int, np.float64)),
        get_slot(("PyType_GetSlot", ctypes.pythonapi))(np.float64, _TP_ALLOC),
        id(None),
        *(routine.sources[number].argument for number in inputs),
    ]
    function: PointCall = builtin(helpers.POINT_CALL, words, library)
    return function
