"""Values that hold more than numbers: labels, masks, chunks or gradients. Their library takes over the call.

It takes off what is its own, calls the `FlatFunction` on what is left, and puts the like on the results.
"""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from alkajit.errors import UnsupportedError
from alkajit.support import lazy

if TYPE_CHECKING:
    from alkajit.dispatch.flat_function import FlatFunction

# By the name of the file here: the module and the classes. Those that can hold later ones come first.
_CLASSES: dict[str, tuple[str, tuple[str, ...]]] = {
    "xarray": ("xarray", ("DataArray", "Dataset", "Variable")),
    "pandas": ("pandas", ("Series", "DataFrame", "Index")),
    "dask.graph": ("dask.array", ("Array",)),
    "masked": ("numpy.ma", ("MaskedArray",)),
    "autograd.jax_tracing": ("jax.core", ("Tracer",)),
    "autograd.torch_autograd": ("torch", ("Tensor",)),
}


class Wrapper(ABC):
    what: str  # as in "x is a Dask array"

    @abstractmethod
    def call(self, task: "FlatFunction", values: Sequence[Any]) -> list[Any]:
        """One result for each of the task's. Some value is claimed, and none by an earlier wrapper."""

    def claims(self, value: Any) -> bool:
        """Asked of each instance of its classes."""
        return True

    def rows(self, name: str, value: Any) -> Sequence[Any]:
        """Along its first axis, which it has."""
        return [value[row] for row in range(value.shape[0])]

    def members(self, name: str, names: Sequence[str | None], value: Any) -> Sequence[Any] | None:
        """What it unpacks into, for a group whose members have these names. None if it is one number."""
        return self.rows(name, value) if value.shape else None


_by_type: dict[type, tuple[int, Wrapper] | None] = {}


def wrapper_of(value: Any) -> Wrapper | None:
    return found[1] if (found := _ranked(value)) else None


def call_wrapped(
    task: "FlatFunction", values: Sequence[Any], has_out: bool, has_stream: bool
) -> list[Any] | None:
    """None if no value is wrapped."""
    found = {ranked: number for number, value in enumerate(values) if (ranked := _ranked(value))}
    if not found:
        return None
    _, wrapper = first = min(found)
    if has_out or has_stream:
        keyword = "out" if has_out else "stream"
        raise UnsupportedError(
            f"{task.names[found[first]]} is {wrapper.what}, which a call with {keyword}= cannot take",
            f"Leave out {keyword}=, or pass plain arrays.",
        )
    return wrapper.call(task, values)


def _ranked(value: Any) -> tuple[int, Wrapper] | None:
    if (kind := type(value)) not in _by_type:
        _by_type[kind] = _find(value)
    return found if (found := _by_type[kind]) and found[1].claims(value) else None


def _find(value: Any) -> tuple[int, Wrapper] | None:
    for rank, (name, (module, classes)) in enumerate(_CLASSES.items()):
        if isinstance(value, tuple(getattr(sys.modules.get(module), one, ()) for one in classes)):
            with lazy.lock:
                return rank, importlib.import_module(f"{__package__}.{name}").WRAPPER
    return None
