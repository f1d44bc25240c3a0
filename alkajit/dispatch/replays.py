"""Recorded calls, and what replays them: a CUDA graph, or a loop on the host."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.errors import ArgumentTypeError, ArgumentValueError
from alkajit.planning.binding.executable import Executable
from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.graphs.graph import CudaGraph
from alkajit.runtime.cuda.streams import read_stream
from alkajit.runtime.values import SCALARS
from . import on_device
from .call import Call, launch_arg
from .dispatcher import Dispatcher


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


class HostReplay:
    """Replays calls on host arrays, one by one."""

    def __init__(self, calls: list[Recorded]) -> None:
        self._calls = calls
        self._lock = threading.RLock()

    @property
    def kernel_count(self) -> int:
        return len(self._calls)

    def launch(self, stream: Any) -> None:
        with self._lock:
            for dispatcher, values, outs, out_names, *_ in self._calls:
                dispatcher.run(values, outs, out_names, stream)

    def update(self, number: int, values: Sequence[Any], outs: list[Any] | None) -> None:
        with self._lock:
            self._calls[number] = self._calls[number].changed(values, outs, None)[0]

    def clone(self) -> "HostReplay":
        with self._lock:
            return HostReplay(list(self._calls))


class GpuReplay:
    """Replays calls as a CUDA graph, by default on `stream`. `places` has each call's subgraph index."""

    def __init__(self, calls: list[Recorded], places: Sequence[int], graph: CudaGraph, stream: Any) -> None:
        self._calls = calls
        self._places = places
        self._graph = graph
        self._stream = stream
        self._lock = threading.RLock()

    @property
    def kernel_count(self) -> int:
        return self._graph.kernel_count

    def launch(self, stream: Any) -> None:
        stream = self._stream if stream is None else stream
        self._graph.launch(None if stream is None else read_stream("stream", stream))

    def update(self, number: int, values: Sequence[Any], outs: list[Any] | None) -> None:
        with self._lock:
            recorded, call, executable = self._calls[number].changed(values, outs, self._graph.gpu)
            recording, _ = on_device.record(call, self._graph.gpu, executable, LEGACY)
            self._graph.replace(self._places[number], recording)
            self._calls[number] = recorded

    def clone(self) -> "GpuReplay":
        with self._lock:
            other = GpuReplay(list(self._calls), self._places, self._graph.clone(), self._stream)
        for number, place in enumerate(self._places):
            if other._graph.subgraphs[place].recording.scratch:
                other.update(number, other._calls[number].values, None)
        return other


Replay = HostReplay | GpuReplay


def _snapshot(value: Any) -> Any:
    """Copy a value's lists at every depth, since their numbers are recorded by value. Arrays stay."""
    pending = [holder := [value]]
    while pending:
        for number, item in enumerate(items := pending.pop()):
            if isinstance(item, list | tuple):
                items[number] = list(item)
                pending.append(items[number])
    return holder[0]
