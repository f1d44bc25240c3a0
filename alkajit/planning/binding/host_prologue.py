"""Binds the work on a call's scalars, which the host does before any kernel runs."""

import math
from collections.abc import Callable
from typing import Any

from alkajit.optimize.precision.mixed import loses_float32_precision
from alkajit.planning.hoisted import HoistedPrograms
from alkajit.planning.operands import reader
from alkajit.planning.optimize_options import ScalarRegime
from alkajit.runtime.cpu.scalar_call import scalar_call
from alkajit.runtime.target import LaunchArgs

_MAX_SCALAR = 2.0**128  # so that products of several cannot reach 0 or infinity, and pass for harmless
_MAX_VALUE = {4: 2.0**120, 8: 2.0**512}  # that the host may hand on, by the bytes of a number

# Returns the hoisted values, or the regime of the scalars if the programs are not right for it.
HostPrologue = Callable[[LaunchArgs], list[Any] | ScalarRegime]


def bind_host_prologue(programs: HoistedPrograms) -> HostPrologue | None:
    """Bind the checks on a call's scalars and the work hoisted to the host. None if there is neither."""
    if not programs.checked_scalars and not programs.integer_args:
        return None
    call, read = None, []
    if programs.on_host:
        hashed = programs.on_host.hashed
        read, kernel = hashed.program.inputs, programs.specialization.scalar_kernel(hashed)
        call = scalar_call(kernel, len(read), range(len(read)), len(hashed.program.outputs))
    # Those that the host does not read also move to the front of their products.
    read_scalars = reader([programs.operands[n] for n in dict.fromkeys([*read, *programs.checked_scalars])])
    high = _MAX_VALUE[programs.dtype.itemsize]
    highest_scalar = min(high, _MAX_SCALAR)
    integer_args, integer_limit = programs.integer_args, programs.integer_limit
    read_sensitive = programs.sensitive and reader(programs.sensitive)

    def run(args: LaunchArgs) -> list[Any] | ScalarRegime:
        for index in integer_args:
            if abs(args[index]) >= integer_limit:
                return ScalarRegime.LARGE_INTEGERS
        scalars = read_scalars(args)
        values = call(scalars[: len(read)], None, None) if call else []
        assert values is not None
        if not _are_within(highest_scalar, scalars) or not _are_within(high, values):
            return ScalarRegime.EXTREME
        if read_sensitive and any(map(loses_float32_precision, read_sensitive(args + values))):
            return ScalarRegime.EXTREME
        return values

    return run


def _are_within(high: float, values: list[float]) -> bool:
    """Whether each magnitude is between 1/high and high, or else zero, infinite or NaN."""
    low, sizes = 1 / high, list(map(abs, values))
    is_plain = not sizes or (low < min(sizes) and max(sizes) < high)
    return is_plain or all(low < size < high for size in sizes if 0 < size < math.inf)
