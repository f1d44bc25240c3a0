"""Replays recorded calls on host arrays, fused where they allow it."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.arrays import import_array
from alkajit.planning.fusion.accesses import Access, CallAccesses
from alkajit.planning.fusion.chain import Chain, Group
from alkajit.planning.fusion.kernel import FusedKernel, Kernels
from alkajit.runtime.cpu.target import cpu_target
from alkajit.runtime.target import LaunchArgs
from alkajit.runtime.values import address_of, scalar_arg
from alkajit.support import fenv
from .call import Call
from .placement import Placement
from .recorded import HOST_CHECK_ERRORS, Recorded, accesses_of


class _Fusible(NamedTuple):
    """A call that the CPU can run from its arrays' addresses, without reading its values again."""

    call: Call
    accesses: CallAccesses
    scalars: dict[int, NDArray[Any]]  # the arrays without axes, by argument
    borrowed: list[tuple[str, Any, NDArray[Any]]]  # other libraries' arrays, with their names and views
    placement: Placement | None

    @classmethod
    def of(cls, recorded: Recorded) -> "_Fusible | None":
        dispatcher, values, outs, out_names, *_ = recorded
        call, scalars, borrowed = Call(dispatcher.names, values, out_names, outs, None), {}, []
        names, reads = [*dispatcher.names, *out_names], [*call.values, *(call.outs or ())]
        for number, (name, given, read) in enumerate(zip(names, [*values, *outs], reads, strict=True)):
            imported = None if isinstance(given, np.generic) else import_array(name, given)
            if isinstance(array := imported.array if imported else given, np.ndarray):
                borrowed += [(name, given, array)] if imported else []
                if not isinstance(read, np.ndarray):
                    scalars[number] = array
                elif address_of(read) != address_of(array):  # it is converted at each call
                    return None
            elif isinstance(read, np.ndarray):  # from a list
                return None
        gpu, executable = dispatcher.prepare(call)
        host_reads = [Access.whole(address_of(array), array) for array in scalars.values()]
        if gpu or not (accesses := accesses_of(executable.plan, call.values, call.outs or (), host_reads)):
            return None
        placement = dispatcher.host_runner(executable, call.values).placement
        fusible = cls(call, accesses, scalars, borrowed, placement)
        return None if fusible.has_moved() else fusible

    def has_moved(self) -> bool:
        """Whether another library now gives a different view of one of its arrays, as of a resized tensor."""
        for name, given, view in self.borrowed:
            if not (now := import_array(name, given)) or not isinstance(now.array, np.ndarray):
                return True
            if Access.whole(address_of(now.array), now.array) != Access.whole(address_of(view), view):
                return True
        return False

    def args(self) -> LaunchArgs:
        args = self.accesses.args.copy()
        for number, array in self.scalars.items():
            args[number] = scalar_arg(array[()])
        return args

    def stays_on_cpu(self, args: LaunchArgs) -> bool:
        return not self.placement or self.placement.stays_on_cpu(self.accesses.plan.trip_count(args))


class HostReplay:
    """Replays calls on host arrays. It fuses them when it is first asked for its kernels."""

    def __init__(self, calls: list[Recorded]) -> None:
        self._calls = calls
        self._fusible: list[_Fusible | None] = [None] * len(calls)
        self._chain = Chain([None] * len(calls), Kernels(cpu_target()))
        self._unread = set(range(len(calls) if len(calls) > 1 else 0))  # the calls that are new to the chain
        self._lock = threading.RLock()

    @property
    def kernel_count(self) -> int:
        with self._lock, fenv.kept():
            return len(self._groups())

    def launch(self, stream: Any) -> None:
        with self._lock, fenv.kept():
            for numbers, kernel, _ in self._groups():
                # A named stream may have copies into the arrays, which only a whole call waits for.
                if kernel and stream is None and self._run_fused(numbers, kernel):
                    continue
                for number in numbers:
                    dispatcher, values, outs, out_names, *_ = self._calls[number]
                    dispatcher.run(values, outs, out_names, stream)
                    if kernel and (one := self._fusible[number]):
                        if one.has_moved():
                            self._unread.add(number)
                        elif not one.stays_on_cpu(one.args()):
                            self._chain.replace(number, None)

    def update(self, number: int, values: Sequence[Any], outs: list[Any] | None) -> None:
        with self._lock:
            self._calls[number] = self._calls[number].changed(values, outs, None)[0]
            self._fusible[number] = None
            if len(self._calls) > 1:
                self._unread.add(number)

    def clone(self) -> "HostReplay":
        with self._lock:
            other = HostReplay(self._calls.copy())
            other._fusible, other._chain = self._fusible.copy(), self._chain.copy()
            other._unread = self._unread.copy()
            return other

    def _groups(self) -> list[Group]:
        for number in self._unread:
            one = self._fusible[number] = _Fusible.of(self._calls[number])
            self._chain.replace(number, one.accesses if one else None)
        self._unread.clear()
        return self._chain.groups()

    def _run_fused(self, numbers: range, kernel: FusedKernel) -> bool:
        """Run a group's kernel, or return False if the calls must run apart this time."""
        calls = list(filter(None, self._fusible[numbers.start : numbers.stop]))
        if any(map(_Fusible.has_moved, calls)):
            return False
        args = [one.args() for one in calls]
        # Apart, the calls before one with a wrong index still run.
        with contextlib.suppress(*HOST_CHECK_ERRORS):
            if all(map(_Fusible.stays_on_cpu, calls, args)) and kernel.run(args, 0):
                for one in calls:
                    one.call.note_writes()
                return True
        return False
