"""Calls a CPU kernel on Python's floats without running any Python."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.codegen.cpu import elementwise
from alkajit.runtime.native import helpers
from alkajit.runtime.native.builtin import builtin
from alkajit.runtime.native.jit import JitModule
from alkajit.runtime.native.structs import ScalarCall

# Takes the values, the arrays of `out` and the stream of a call. It returns the results, or None to decline.
GuardedCall = Callable[[Sequence[Any], list[Any] | None, Any], list[Any] | None]

MAX_SCALARS = 4096  # arguments and results together, since they lie on the stack
_TP_ALLOC = 47
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


def scalar_call(
    module: JitModule,
    arguments: int,
    sources: Sequence[int],
    results: int,
    result_type: type = float,
    integer_limit: float = math.inf,
    fallback: GuardedCall = lambda *call: None,
) -> GuardedCall:
    """Wrap a float64 kernel as a built-in function of real scalars. Operand i is argument `sources[i]`.

    Other calls go to `fallback`, as do those with an integer that is not below `integer_limit`.
    """
    closure = ScalarCall(
        kernel=module.addresses[elementwise.ENTRY],
        arguments=arguments,
        operands=len(sources),
        results=results,
        header=object.__basicsize__,
        float=float,
        int=int,
        float64=np.float64,
        none=None,
        result_type=result_type,
        allocate=_get_slot(result_type, _TP_ALLOC),
        integer_limit=integer_limit,
        fallback=fallback,
    )
    call: GuardedCall = builtin(
        helpers.SCALAR_CALL, closure, struct.pack(f"={len(sources)}q", *sources), module
    )
    return call
