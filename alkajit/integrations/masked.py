"""Calls on NumPy's masked arrays. A point is masked if any value is, and no kernel sees a masked number."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.runtime.values import read_host_array
from .abstract_eval import eval_checked
from .wrapper import Wrapper, is_masked

# The identity of each reduction, which stands in for a masked point.
_IDENTITIES = {
    **dict.fromkeys(["sum", "mean", "norm", "any"], 0.0),
    **dict.fromkeys(["prod", "all"], 1.0),
    **dict.fromkeys(["min", "argmin"], math.inf),
    **dict.fromkeys(["max", "argmax"], -math.inf),
}


class _MaskedWrapper(Wrapper):
    description = "a masked array"

    def claims(self, value: Any) -> bool:
        return is_masked(value)

    accepts = claims

    def call(self, function: FlatFunction, values: Sequence[Any]) -> list[Any]:
        call = MaskedCall(function, values)
        if function.reduction:
            mask = is_all_masked(call.counts, call.rows.length)
            return [with_mask(result, mask) for result in call.reduced(function)]
        first = next(filter(is_masked, values))
        return [with_mask(result, call.mask, first) for result in call.results(function)]


class MaskedCall:
    """A call on masked arrays, split into plain values and one combined mask over its points.

    The methods take the function, with any reduction over the same axes, and return arrays without masks.
    """

    def __init__(self, function: FlatFunction, given: Sequence[Any]) -> None:
        self._values = list(map(_filled, function.names, given))
        call = eval_checked(function, self._values)
        self.rows, self._dtype = call.rows, call.dtype
        masks = {n: np.asarray(np.ma.getmask(value)) for n, value in enumerate(given) if is_masked(value)}
        masks = {number: own for number, own in masks.items() if own.any()}
        tables = {number: masks.pop(number) for number in call.entries if number in masks}
        mask = functools.reduce(operator.or_, masks.values(), np.False_)
        if tables and not mask.all():
            reads = function.masked_reads(tuple(tables), self._dtype)
            mask = mask | reads([*self._values, *tables.values()])[0]
        self.mask = np.broadcast_to(mask, call.shape)

    @functools.cached_property
    def counts(self) -> NDArray[Any]:
        """The number of unmasked points in each reduction row."""
        return np.asarray(self.rows.length - np.count_nonzero(self.mask, tuple(self.rows.reduced_axes)))

    def results(self, function: FlatFunction) -> list[Any]:
        """Call the function on the plain values, or return zeros if every point is masked."""
        if self.mask.size and self.mask.all():  # a masked scalar's 0 might be refused as an index
            return [np.zeros(*spec) for spec in eval_checked(function, self._values).results]
        return function(self._values)

    def reduced(self, function: FlatFunction) -> list[Any]:
        """Reduce the unmasked points."""
        assert function.reduction
        name, rows, mask = function.reduction.name, self.rows, self.mask
        if mask.all() or not mask.any():
            return self.results(function)
        reduction = function.reduction._replace(name="sum") if name == "mean" else function.reduction
        masking = function.mask_to_identity(_IDENTITIES[name], self._dtype).reducing(reduction)
        results = masking([*self._values, mask])
        if name == "mean":
            pairs = zip(results, eval_checked(function, self._values).results, strict=True)
            return [divided(total, self.counts).astype(spec.dtype) for total, spec in pairs]
        if name in ("argmin", "argmax"):
            by_row = mask.transpose(rows.kept_axes + rows.reduced_axes).reshape(*rows.shape, -1)
            return [_unmasked_indices(np.asarray(result), by_row) for result in results]
        return results


def is_all_masked(counts: NDArray[Any], length: int) -> Any:
    """Whether each reduction row is masked. As in `numpy.ma`, an empty row is not."""
    return (counts == 0) & bool(length)


def divided(totals: Any, counts: Any) -> NDArray[Any]:
    """Divide sums by counts, real and imaginary parts separately: complex division turns inf into NaN."""
    means = np.array(totals, np.result_type(totals.dtype, np.float64))
    with np.errstate(all="ignore"):
        for part in (means.real, means.imag) if means.dtype.kind == "c" else (means,):
            part /= counts
    return means


def _unmasked_indices(indices: NDArray[Any], by_row: NDArray[np.bool_]) -> NDArray[Any]:
    """Replace each argmin or argmax that is a masked point by the row's first unmasked point."""
    masks = np.broadcast_to(by_row, (*indices.shape, by_row.shape[-1]))  # a masked one only wins a tie
    return np.where(np.take_along_axis(masks, indices[..., None], -1)[..., 0], by_row.argmin(-1), indices)


def _filled(name: str, value: Any) -> Any:
    if value is np.ma.masked:  # its dtype says nothing
        return 0.0
    if not is_masked(value):
        return WRAPPER.read(name, value)
    read_host_array(name, value.data)
    return np.asarray(value.filled(0))


def with_mask(result: Any, mask: Any, like: Any = None) -> Any:
    """Attach a mask to a result, with the hardness and the fill value of `like`."""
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


WRAPPER = _MaskedWrapper()
