"""Runs one function on any target, and keeps the kernels that this took."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import ArgumentValueError
from ..ir.routine import Routine
from .cpu.target import cpu_target
from .cuda.array import DeviceArray
from .cuda.gpu import open_gpu
from .cuda.target import GpuTarget
from .plan import Plan
from .target import Target
from .values import SCALARS, is_complex, read_host_array, read_number
from .variant import Variant, made_once

_PLANS_KEPT = 64


class Evaluator:
    """`lower` gets the numbers of the complex arguments. `device` is "auto", "cpu", "cuda" or an ordinal."""

    def __init__(
        self,
        lower: Callable[[frozenset[int]], Routine],
        names: Sequence[str],
        device: str | int,
        dtype: np.dtype[Any] | None,
        math: str,
    ) -> None:
        self._lower = lower
        self._names = names
        self._device = device
        self._dtype = dtype
        self._math = math
        self._variants: dict[frozenset[int], Variant] = {}
        self._plans: dict[tuple[object, ...], Plan] = {}

    def __call__(self, given: Sequence[object]) -> list[Any]:
        """One array per result: on the GPU if any value is, and a scalar if it has no axes."""
        values = list(map(_read, self._names, given))
        resident = {value.device for value in values if type(value) is DeviceArray}
        ordinal = self._choose_gpu(resident, values)
        results = self._run(cpu_target() if ordinal is None else GpuTarget(open_gpu(ordinal)), values)
        if resident:
            return results
        if ordinal is not None:
            results = [result.numpy() for result in results]
        return [result if result.ndim else result[()] for result in results]

    def _choose_gpu(self, resident: set[int], values: Sequence[Any]) -> int | None:
        """The ordinal to run on, or None for the CPU."""
        if not resident:
            return self._device if isinstance(self._device, int) else 0 if self._device == "cuda" else None
        ordinal = min(resident)
        if len(resident) == 1 and self._device in ("auto", "cuda", ordinal):
            return ordinal
        places = {
            value.device: f"{name} is on GPU {value.device}"
            for name, value in zip(self._names, values, strict=True)
            if type(value) is DeviceArray
        }
        wanted = f"cuda:{self._device}" if isinstance(self._device, int) else self._device
        raise ArgumentValueError(
            f"{' and '.join(places.values())}, with device={wanted!r}",
            "Move the arrays to one device with .numpy() and to_device(), and name that device or none.",
        )

    def _run(self, target: Target, values: list[Any]) -> list[Any]:
        key: list[object] = [target]
        words: list[float] = []
        for number, value in enumerate(values):
            if isinstance(value, SCALARS):
                key.append(type(value))
                scalar = complex(value)
                words += scalar.real, scalar.imag
            else:
                array = values[number] = target.adopt(value)
                key.append((array.dtype, array.shape, array.strides))
                words += target.address(array), 0
        plan = self._plans.get(tuple(key))
        if plan is None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[tuple(key)] = self._plan(target, values)
        return plan.run(words)

    def _plan(self, target: Target, values: Sequence[Any]) -> Plan:
        complex_arguments = frozenset(number for number, value in enumerate(values) if is_complex(value))
        variant = made_once(
            self._variants, complex_arguments, lambda: Variant(self._lower(complex_arguments), self._math)
        )
        return Plan(target, variant, self._names, values, self._dtype)


def _read(name: str, value: object) -> Any:
    """A float or a complex, a NumPy scalar or array, or a DeviceArray."""
    if type(value) is float or type(value) is DeviceArray:
        return value
    if type(value) is not np.ndarray and (number := read_number(name, value)) is not None:
        return number
    array = read_host_array(name, value)
    return array if array.ndim else array[()]
