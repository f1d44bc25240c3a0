"""The base class of the integrations, and the checks of values that they share."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import ArgumentTypeError
from alkajit.runtime.values import read_host_array, read_number


class Wrapper(ABC):
    """Handles calls on one library's values: unwraps them, calls the function, and wraps the results."""

    description: str  # as in "x is a Dask array"

    @abstractmethod
    def call(self, function: FlatFunction, values: Sequence[Any]) -> list[Any]:
        """Unwrap the values, call the function and wrap its results. No earlier wrapper claims a value."""

    def claims(self, value: Any) -> bool:
        """Whether this instance of one of the wrapper's registered classes needs the wrapper."""
        return True

    def accepts(self, value: Any) -> bool:
        """Whether `call` takes this value as it is. Any other must be a number or a plain host array."""
        return True

    def read(self, name: str, value: Any) -> Any:
        """Check the dtype of an accepted value, or convert any other to a number or a NumPy array."""
        if self.accepts(value):
            check_dtype(name, value.dtype)
            return value
        return read_host_array(name, value) if (number := read_number(name, value)) is None else number

    def members(self, name: str, names: Sequence[str | None], value: Any) -> Sequence[Any] | None:
        """Unpack a value for a group of arguments that have these names. Return None for a scalar."""
        # Without the ellipsis, a masked scalar would lose its dtype.
        return [value[row, ...] for row in range(value.shape[0])] if value.shape else None


def check_dtype(name: str, dtype: Any) -> None:
    if not isinstance(dtype, np.dtype) or dtype.kind not in "fiubc":
        raise ArgumentTypeError(f"{name} has dtype {dtype}", "Convert it to float64 or float32.")


def is_masked(value: Any) -> bool:
    """Whether the value is a masked array, and not of a subclass, which may carry more than a mask."""
    return type(value) is np.ma.MaskedArray or value is np.ma.masked


def is_cupy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))
