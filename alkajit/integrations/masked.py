"""NumPy's masked arrays. A point is masked if any value is, and no kernel sees a hidden number."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.runtime.values import read_host_array
from .abstract_eval import sizes_of
from .wrapper import Wrapper, is_masked

# What a masked point counts as.
_NEUTRAL = {
    **dict.fromkeys(["sum", "mean", "norm", "any"], 0.0),
    **dict.fromkeys(["prod", "all"], 1.0),
    **dict.fromkeys(["min", "argmin"], math.inf),
    **dict.fromkeys(["max", "argmax"], -math.inf),
}


class _Masked(Wrapper):
    description = "a masked array"

    def claims(self, value: Any) -> bool:
        return is_masked(value)

    accepts = claims

    def members(self, name: str, names: Sequence[str | None], value: Any) -> Sequence[Any] | None:
        # Without the ellipsis, a masked scalar would lose its dtype.
        return [value[row, ...] for row in range(len(value))] if value.shape else None

    def call(self, task: FlatFunction, values: Sequence[Any]) -> list[Any]:
        call = MaskedCall(task, values)
        if task.reduction:
            return [
                with_mask(one, is_all_masked(call.counts, call.lanes.length)) for one in call.reduced(task)
            ]
        first = next(filter(is_masked, values))
        return [with_mask(result, call.hidden, first) for result in call.results(task)]


class MaskedCall:
    """Its methods take the task, with any reduction over the same axes, and give plain results."""

    def __init__(self, task: FlatFunction, given: Sequence[Any]) -> None:
        self._values = list(map(_filled, task.names, given))
        sizes = sizes_of(task, self._values)
        self.lanes, self._dtype = sizes.lanes, sizes.dtype
        masks = {n: np.asarray(np.ma.getmask(one)) for n, one in enumerate(given) if is_masked(one)}
        masks = {number: mask for number, mask in masks.items() if mask.any()}
        tables = {number: masks.pop(number) for number in sizes.entries if number in masks}
        hidden = functools.reduce(operator.or_, masks.values(), np.False_)
        if tables and not hidden.all():
            reads = task.masked_reads(tuple(tables), self._dtype)
            hidden = hidden | reads([*self._values, *tables.values()])[0]
        self.hidden = np.broadcast_to(hidden, sizes.shape)

    @functools.cached_property
    def counts(self) -> NDArray[Any]:
        """Of the points that each lane has left."""
        return np.asarray(self.lanes.length - np.count_nonzero(self.hidden, tuple(self.lanes.reduced_axes)))

    def results(self, task: FlatFunction) -> list[Any]:
        """Nothing runs if all is hidden, since the 0 in place of a scalar might be refused as an index."""
        if self.hidden.size and self.hidden.all():
            return [np.zeros(*form) for form in sizes_of(task, self._values).results]
        return task(self._values)

    def reduced(self, task: FlatFunction) -> list[Any]:
        assert task.reduction
        name, lanes, hidden = task.reduction.name, self.lanes, self.hidden
        if hidden.all() or not hidden.any():
            return self.results(task)
        reduction = task.reduction._replace(name="sum") if name == "mean" else task.reduction
        results = task.mask_to_identity(_NEUTRAL[name], self._dtype).reducing(reduction)(
            [*self._values, hidden]
        )
        if name == "mean":
            pairs = zip(results, sizes_of(task, self._values).results, strict=True)
            return [divided(total, self.counts).astype(form.dtype) for total, form in pairs]
        if name in ("argmin", "argmax"):
            by_lane = hidden.transpose(lanes.kept_axes + lanes.reduced_axes).reshape(*lanes.shape, -1)
            return [_not_hidden(np.asarray(result), by_lane) for result in results]
        return results


def is_all_masked(counts: NDArray[Any], length: int) -> Any:
    """By lane. As in numpy.ma, one of no points is not."""
    return (counts == 0) & bool(length)


def divided(totals: Any, counts: Any) -> NDArray[Any]:
    """Part by part, since a complex division makes NaN of the partner of an infinite part."""
    means = np.array(totals, np.result_type(totals.dtype, np.float64))
    with np.errstate(all="ignore"):
        for part in (means.real, means.imag) if means.dtype.kind == "c" else (means,):
            part /= counts
    return means


def _not_hidden(indices: NDArray[Any], by_lane: NDArray[np.bool_]) -> NDArray[Any]:
    """A masked point wins only by a tie with all the others, so the first of those is meant."""
    masks = np.broadcast_to(by_lane, (*indices.shape, by_lane.shape[-1]))
    return np.where(np.take_along_axis(masks, indices[..., None], -1)[..., 0], by_lane.argmin(-1), indices)


def _filled(name: str, value: Any) -> Any:
    if value is np.ma.masked:  # its dtype says nothing
        return 0.0
    if not is_masked(value):
        return WRAPPER.read(name, value)
    read_host_array(name, value.data)
    return np.asarray(value.filled(0))


def with_mask(result: Any, mask: Any, like: Any = None) -> Any:
    if not result.shape:
        return np.ma.masked if mask else result[()]
    masked: Any = np.ma.MaskedArray(result, np.broadcast_to(mask, result.shape).copy())
    if like is None or like is np.ma.masked:
        return masked
    if like.hardmask:
        masked.harden_mask()
    if result.dtype.kind != "b":
        fill = like.view().fill_value  # asking the array itself would change it
        is_default = fill == np.array(np.ma.default_fill_value(like)).astype(fill.dtype)
        if not is_default and np.can_cast(like.dtype, result.dtype, "same_kind"):
            with np.errstate(over="ignore"):
                masked.fill_value = fill.astype(result.dtype)
    return masked


WRAPPER = _Masked()
