"""A call's backward pass in PyTorch, outside and inside a graph of `torch.compile`.

Such a graph is traced once, with a cotangent for each of its outputs. PyTorch calls those its tangents, and
later fills them with zeros for outputs that are not used. A result with such a cotangent must be left out:
it costs time, and may be NaN or have no derivative. So the kernels are then chosen when the graph runs.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from alkajit.arrays.torch import INTERNALS
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import UnsupportedError
from . import torch_operator
from .rules import Derivatives

Cotangents = dict[int, Any]  # by result
# Functions with one program may have different derivatives. Unlike an `id`, a number recurs in the next run.
_numbers: dict[FlatFunction, int] = {}


def gradients(
    derivatives: Derivatives, values: Sequence[Any], wrt: tuple[int, ...], cotangents: Cotangents
) -> list[Any]:
    """Compute the gradient of each `wrt` argument, with that argument's device and dtype."""
    found = derivatives.vjp(values, wrt, cotangents)
    return [found[n].to(values[n]) if n in found else torch.zeros_like(values[n]) for n in wrt]


def is_traced() -> bool:
    """Whether `torch.compile` is tracing a backward pass."""
    return INTERNALS.make_fx_mode() is not None and bool(INTERNALS.graph_tangents())


def record(
    derivatives: Derivatives,
    derivatives_of: Callable[[FlatFunction, Sequence[Any]], Derivatives],
    values: Sequence[Any],
    wrt: tuple[int, ...],
    cotangents: Cotangents,
) -> list[Any]:
    """Add `gradients` to the graph that is being traced. `derivatives_of` serves the values of each run."""
    function, count, used = derivatives.call.function, len(values), tuple(cotangents)
    tangents, sources = _sources(cotangents)
    if not sources:
        with suppress(UnsupportedError):  # a missing derivative is refused only if the pass is ever run
            return gradients(derivatives, values, wrt, cotangents)

    def run(operands: list[Any]) -> list[Any]:
        values, rest = operands[:count], operands[count:]
        nonzero = _without_unused(dict(zip(used, rest, strict=False)), rest[len(used) :], sources)
        return [one.contiguous() for one in gradients(derivatives_of(function, values), values, wrt, nonzero)]

    def empty_results(operands: list[Any]) -> list[Any]:
        return [operands[n].new_empty(operands[n].shape) for n in wrt]

    identity = _numbers.setdefault(function, len(_numbers)), count, wrt, used, sources
    operation = torch_operator.Operation(identity, run, empty_results)
    return torch_operator.record(operation, [*values, *cotangents.values(), *tangents])


def _sources(cotangents: Cotangents) -> tuple[list[Any], dict[int, list[int]]]:
    """Find the graph's tangents that the cotangents are computed from, and each one's positions among them.

    A cotangent that depends on all of them is left out, since a backward pass uses at least one output.
    """
    tangents, positions, sources = INTERNALS.graph_tangents(), dict[Any, int](), {}
    for result, cotangent in cotangents.items() if len(tangents) > 1 else ():
        ancestors = _ancestors(INTERNALS.graph_node(cotangent))
        nodes = [node for node in tangents if node in ancestors]
        if 0 < len(nodes) < len(tangents):
            sources[result] = [positions.setdefault(node, len(positions)) for node in nodes]
    return [tangents[node] for node in positions], sources


def _ancestors(node: Any) -> set[Any]:
    """An FX node, if there is one, and all that it is computed from."""
    found, newest = set[Any](), {node} - {None}
    while newest:
        found |= newest
        newest = {operand for one in newest for operand in one.all_input_nodes} - found
    return found


def _without_unused(cotangents: Cotangents, tangents: list[Any], sources: dict[int, list[int]]) -> Cotangents:
    """Drop the cotangents that come only from unused outputs.

    Reading tensors waits for a GPU, so that is done only where all sources look as if they had been filled.
    """
    is_filled = list(map(INTERNALS.may_be_zero_filled, tangents))
    suspects = [n for n, positions in sources.items() if all(map(is_filled.__getitem__, positions))]
    if not suspects or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return cotangents
    evidence = {n: _evidence(cotangents[n], [tangents[at] for at in sources[n]]) for n in suspects}
    norms = INTERNALS.norms([tensor for tensors in evidence.values() for tensor in tensors], 1)
    read = iter(torch.stack([norm.to(norms[0].device) for norm in norms]).tolist())
    unused = [n for n, tensors in evidence.items() if sum(itertools.islice(read, len(tensors))) == 0]
    return {n: cotangent for n, cotangent in cotangents.items() if n not in unused}


def _evidence(cotangent: Any, tangents: list[Any]) -> list[Any]:
    """The tensors that hold only zeros if a cotangent, computed from these tangents, is unused."""
    # A custom backward function may add to zeros. NaNs do not count, as that of `amax` makes them of zeros.
    return tangents if cotangent is tangents[0] else [*tangents, cotangent.masked_fill(cotangent.isnan(), 0)]
