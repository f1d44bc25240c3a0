"""A recorded call, and what fusion needs to know of it."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.errors import ArgumentTypeError, ArgumentValueError, TableIndexError, UnsupportedError
from alkajit.planning.binding.executable import Executable, regime_for
from alkajit.planning.call_plan import USUAL, CallPlan
from alkajit.planning.fusion.accesses import Access, CallAccesses
from alkajit.planning.fusion.grouping import is_small_enough
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.values import SCALARS
from .call import Call, is_direct, launch_arg
from .dispatcher import Dispatcher

HOST_CHECK_ERRORS = TableIndexError, UnsupportedError


class Recorded(NamedTuple):
    """One recorded call, with its values and `outs` as they were given."""

    dispatcher: Dispatcher
    values: Sequence[Any]
    outs: list[Any]
    out_names: Sequence[str]
    dtypes: list[np.dtype[Any] | None]  # of each value that is an array
    precision: np.dtype[Any]

    @classmethod
    def of(
        cls,
        dispatcher: Dispatcher,
        values: Sequence[Any],
        outs: list[Any],
        names: Sequence[str],
        call: Call,
        plan: CallPlan,
    ) -> "Recorded":
        # For its errors, which a launch would raise too late. An array without axes may have no value yet.
        if not any(
            isinstance(read, np.generic) and not isinstance(given, np.generic)
            for given, read in zip(values, call.values, strict=True)
        ):
            plan.trip_count(list(map(launch_arg, call.values)))
        values = list(map(_snapshot, values))
        dtypes = [None if isinstance(value, SCALARS) else value.dtype for value in call.values]
        return cls(dispatcher, values, outs, names, dtypes, plan.dtype)

    def changed(
        self, values: Sequence[Any], outs: list[Any] | None, gpu: Gpu | None
    ) -> tuple["Recorded", Call, Executable]:
        """Validate new arguments for this recorded call, and plan it again. Its arrays must stay on `gpu`."""
        names = [f"the node's {name}" for name in self.out_names] if outs is None else self.out_names
        outs, remedy = self.outs if outs is None else outs, "Convert it, or capture another graph."
        call = Call(self.dispatcher.names, values, names, outs, None)
        for name, value, dtype in zip(self.dispatcher.names, call.values, self.dtypes, strict=True):
            if dtype is not None and not isinstance(value, SCALARS) and value.dtype != dtype:
                raise ArgumentTypeError(
                    f"{name} has dtype {value.dtype}, but had {dtype} when the call was recorded", remedy
                )
        _, executable = self.dispatcher.prepare(call)
        plan = executable.plan
        if (place := next(iter(call.places), None)) is not gpu:
            found, wanted = (f"GPU {one.ordinal}" if one else "the host" for one in (place, gpu))
            raise ArgumentValueError(f"the arrays are on {found}, but the graph's are on {wanted}", remedy)
        if plan.dtype != self.precision:
            raise ArgumentTypeError(
                f"the values give {plan.dtype}, but the call was in {self.precision}", remedy
            )
        return Recorded.of(self.dispatcher, values, outs, self.out_names, call, plan), call, executable


def accesses_of(
    plan: CallPlan, values: Sequence[Any], outs: Sequence[Any], host_reads: Sequence[Access] = ()
) -> CallAccesses | None:
    """Describe a call on values and `outs` that have been read. None if it can never be fused."""
    outputs = len(plan.main.program.outputs)
    if not (plan.points and outputs and is_small_enough(outputs) and all(is_direct(o, plan) for o in outs)):
        return None
    if (routine := plan.specialization.routine).omits_zeros or routine.has_table_results:
        return None
    args, regime = list(map(launch_arg, values)), USUAL
    with contextlib.suppress(*HOST_CHECK_ERRORS):  # an array without axes may have no value yet
        regime = regime_for(plan, args)
    return CallAccesses(plan, regime, [*args, *map(launch_arg, outs)], outs, host_reads)


def _snapshot(value: Any) -> Any:
    """Copy a value's lists at every depth, since their numbers are recorded by value. Arrays stay."""
    pending = [holder := [value]]
    while pending:
        for number, item in enumerate(items := pending.pop()):
            if isinstance(item, list | tuple):
                items[number] = list(item)
                pending.append(items[number])
    return holder[0]
