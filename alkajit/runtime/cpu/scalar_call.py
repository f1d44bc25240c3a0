"""The way from Python's floats to a kernel and back that runs no Python."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.codegen.abi import Signature
from alkajit.codegen.cpu import elementwise
from alkajit.ir.routine import Result, Routine
from alkajit.optimize.precision.integers import largest_exact_input
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.native import helpers
from alkajit.runtime.native.builtin import builtin
from alkajit.runtime.native.jit import JitModule
from alkajit.runtime.values import FLOAT64
from .target import cpu_target

# Takes a value for each argument. It returns the results, or None unless the values are plain real numbers.
PointCall = Callable[..., list[Any] | None]

MOST_WORDS = 4096  # arguments and results, which are on the stack
_TP_ALLOC = 47


def point_call(routine: Routine, hashed: HashedProgram, arguments: int) -> PointCall | None:
    """None unless every result is one real number. Loops that a call must check rule it out too."""
    inputs, results = hashed.program.inputs, len(routine.results)
    if routine.host_checks or set(routine.results) != {Result()} or arguments + results > MOST_WORDS:
        return None
    library = cpu_target().load(hashed, Signature(FLOAT64, 1, (None,) * len(inputs), routine.results))
    sources = [routine.sources[n].argument for n in inputs]
    largest = largest_exact_input(routine.program, range(routine.program.n_inputs))
    return _call(library, arguments, sources, results, np.float64, largest)


def scalar_call(hashed: HashedProgram) -> PointCall:
    """It takes the inputs that the program reads, and gives a float for each output."""
    count = len(hashed.program.inputs)
    library = cpu_target().load_scalar(hashed)
    return _call(library, count, range(count), len(hashed.program.outputs), float, math.inf)


def _call(
    library: JitModule,
    arguments: int,
    sources: Sequence[int],
    results: int,
    kind: type,
    largest_integer: float,
) -> PointCall:
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    args = [
        *(library.addresses[elementwise.ENTRY], arguments, len(sources), results, object.__basicsize__),
        *map(id, (float, int, np.float64, kind)),
        get_slot(("PyType_GetSlot", ctypes.pythonapi))(kind, _TP_ALLOC),
        id(None),
        int(np.float64(largest_integer).view(np.int64)),
        *sources,
    ]
    function: PointCall = builtin(helpers.POINT_CALL, args, library)
    return function
