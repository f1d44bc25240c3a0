"""What `torch.compile` traces in place of a call. Dynamo imports this file as it meets the first call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alkajit.arrays.torch import INTERNALS
from .tokens import function_of
from .torch_autograd import WRAPPER
from .torch_operator import TRACED

_EAGER_KEYWORDS = ("out", "stream", "progress")
# An object that traced code reaches by two names, as it would `torch`, costs each call a guard in Python.
_OTHER_TRACEABLE = (np.ndarray, int, float, complex)


def call(function: Any, reduction: str | None, values: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Put a call into the graph, or else break the graph. Dynamo traces this code, so it is kept plain."""
    leaves = [*values, *keywords.values()]
    while any(isinstance(leaf, (list, tuple)) for leaf in leaves):
        leaves = [item for leaf in leaves for item in (leaf if isinstance(leaf, (list, tuple)) else [leaf])]
    is_traceable = (
        any(isinstance(leaf, Tensor) for leaf in leaves)
        and all(leaf is None or isinstance(leaf, (Tensor, *_OTHER_TRACEABLE)) for leaf in leaves)
        and not any(name in keywords for name in _EAGER_KEYWORDS)
    )
    if not is_traceable:
        return _outside_graph(function, reduction, values, keywords)
    return function._arrange(_in_graph(function._token, reduction, values, keywords))


def _flat_call(token: str, reduction: str | None, values: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if not TRACED:
        INTERNALS.refuse("torch.compile")
    flat_values, _, flat = function_of(token)._bound(reduction, values, dict(keywords))
    return WRAPPER.call(flat, flat_values)


def _eager_call(function: Any, reduction: str | None, values: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return (getattr(function, reduction) if reduction else function)(*values, **keywords)


# Dynamo records this one without tracing into it. AOTAutograd then runs it on fake tensors.
_in_graph = torch.compiler.allow_in_graph(_flat_call)
_outside_graph = torch.compiler.disable(_eager_call)
