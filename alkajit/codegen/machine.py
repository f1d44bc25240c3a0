"""Describes a target and a kernel's arguments to the passes that run when the kernel is compiled."""

from collections.abc import Mapping, Set
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

_GPU_REGISTER_BYTES = 4 * 255  # of one thread, on every architecture


class Machine(NamedTuple):
    """What these passes know of the target and of the kernel's arguments."""

    is_gpu: bool
    registers: int  # how many values of `dtype` they hold
    dtype: np.dtype[Any]
    arrays: Set[int]  # the numbers of the inputs that are loaded for each point. The rest are scalars.
    # By its number, the slot of each input that the argument buffer holds.
    places: Mapping[int, int] = MappingProxyType({})

    @staticmethod
    def gpu(dtype: np.dtype[Any], arrays: Set[int], places: Mapping[int, int]) -> "Machine":
        return Machine(True, _GPU_REGISTER_BYTES // dtype.itemsize, dtype, arrays, places)
