"""Partial reductions of chunks, and how they merge. They are small, so NumPy merges them on the host."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.codegen.reducers import REDUCERS, pairwise
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.integrations.abstract_eval import Shape, eval_checked, eval_unchecked
from alkajit.integrations.masked import MaskedCall, divided, is_all_masked, with_mask
from alkajit.integrations.wrapper import is_cupy, is_masked
from alkajit.runtime.reduction_axes import Reduction, ReductionAxes

_Acc = tuple[NDArray[Any], ...]  # an accumulator. Each field has the result's shape.

_MAX_EXPONENT = 2**12  # scales any mantissa to 0 or infinity


class Partial(NamedTuple):
    """The unfinished reduction of a rectangular block of points."""

    name: str
    extents: Shape  # of the reduced axes
    counts: NDArray[Any]  # of each row's unmasked points. With none, its accumulator means nothing.
    accumulators: list[_Acc]  # by result
    has_masks: bool
    is_on_gpu: bool


def _widened(values: Any) -> Any:
    return values.astype(np.result_type(values.dtype, np.float64)) if values.dtype.kind in "fc" else values


def _add(a: _Acc, b: _Acc) -> _Acc:
    """Add two pairs of a sum and its rounding error, by Knuth's two-sum."""
    total = a[0] + b[0]
    taken = total - a[0]
    return total, a[1] + b[1] + ((a[0] - (total - taken)) + (b[0] - taken))


def _total(acc: _Acc) -> Any:
    return acc[0] + np.nan_to_num(acc[1], nan=0, posinf=0, neginf=0)


def _times_power_of_two(mantissas: Any, exponents: Any) -> Any:
    scaled = np.array(mantissas)
    clipped = np.clip(exponents, -_MAX_EXPONENT, _MAX_EXPONENT).astype(np.int32)
    for part in (scaled.real, scaled.imag) if scaled.dtype.kind == "c" else (scaled,):
        np.ldexp(part, clipped, out=part)
    return scaled


def _split(values: Any) -> _Acc:
    """Split real or complex values into mantissas and exponents."""
    values = np.asarray(values, np.result_type(values.dtype, np.float64))
    exponents = np.frexp(np.maximum(abs(values.real), abs(values.imag)))[1].astype(np.int64)
    return _times_power_of_two(values, -exponents), exponents


def _multiply(a: _Acc, b: _Acc) -> _Acc:
    mantissas, exponents = _split(a[0] * b[0])
    return mantissas, exponents + a[1] + b[1]


def _norm(a: _Acc, b: _Acc) -> _Acc:
    return (np.where(np.isnan(a[0]) | np.isnan(b[0]), np.nan, np.hypot(a[0], b[0])),)


def _first_extreme(is_better: np.ufunc, a: _Acc, b: _Acc) -> _Acc:
    """Pick the better of two (value, index) pairs. NaN beats every number, and a lower index wins a tie."""
    is_earlier, a_is_nan, b_is_nan = b[1] < a[1], a[0] != a[0], b[0] != b[0]
    b_wins = np.where(b[0] == a[0], is_earlier, is_better(b[0], a[0]))
    return _chosen(np.where(a_is_nan, b_is_nan & is_earlier, b_is_nan | b_wins), b, a)


def _chosen(condition: Any, if_true: _Acc, if_false: _Acc) -> _Acc:
    return tuple([np.where(condition, *pair) for pair in zip(if_true, if_false, strict=True)])


class _Rule(NamedTuple):
    """How one reduction is computed from chunks."""

    kernels: tuple[str, ...]  # the reductions that a chunk runs
    join: Callable[[_Acc, _Acc], _Acc]
    start: Callable[..., _Acc] = lambda *results: results
    end: Callable[[_Acc, NDArray[Any]], Any] = lambda acc, counts: acc[-1]


def _ufunc_rule(name: str, join: np.ufunc) -> _Rule:
    return _Rule((name,), lambda a, b: (join(a[0], b[0]),))


_SUM = _Rule(("sum",), _add, lambda sums: (_widened(sums), np.zeros_like(sums)), lambda acc, _: _total(acc))
_RULES = {
    "sum": _SUM,
    "mean": _SUM._replace(end=lambda acc, counts: divided(_total(acc), counts)),
    "prod": _Rule(("prod",), _multiply, _split, lambda acc, _: _times_power_of_two(*acc)),
    "norm": _Rule(("norm",), _norm, lambda norms: (_widened(norms),)),
    "min": _ufunc_rule("min", np.minimum),
    "max": _ufunc_rule("max", np.maximum),
    "argmin": _Rule(("min", "argmin"), functools.partial(_first_extreme, np.less)),
    "argmax": _Rule(("max", "argmax"), functools.partial(_first_extreme, np.greater)),
    "any": _ufunc_rule("any", np.logical_or),
    "all": _ufunc_rule("all", np.logical_and),
}


def of_chunk(function: FlatFunction, values: Sequence[Any]) -> Partial:
    """Reduce one chunk of each value."""
    assert function.reduction
    name, rule = function.reduction.name, _RULES[function.reduction.name]
    summing = function.reducing(function.reduction._replace(name="sum"))  # since a chunk may be empty
    masked = MaskedCall(summing, values) if any(map(is_masked, values)) else None
    call = eval_checked(summing, values)
    rows, runs = call.rows, []
    for kernel in rule.kernels:
        reducing = function.reducing(function.reduction._replace(name=kernel))
        if not rows.length and REDUCERS[kernel].needs_points:
            specs = eval_unchecked(reducing, values)[0].results
            results = [np.zeros(spec.shape + rows.shape, spec.dtype) for spec in specs]
        else:
            results = masked.reduced(reducing) if masked else reducing(values)
        runs.append(list(map(_on_host, results)))
    with np.errstate(all="ignore"):
        accumulators = list(map(rule.start, *runs))
        if name == "prod" and rows.length and any(map(_may_be_out_of_range, runs[0])):
            points = map(_on_host, function.reducing(None)(values))
            accumulators = [_product(np.ma.filled(array, 1), rows) for array in points]
    counts = masked.counts if masked else np.full(rows.shape, rows.length)
    is_on_gpu = any(map(is_cupy, values))
    return Partial(name, rows.reduced(call.shape), counts, accumulators, bool(masked), is_on_gpu)


def _on_host(result: Any) -> Any:
    return result.get() if is_cupy(result) else np.asanyarray(result)


def _may_be_out_of_range(products: NDArray[Any]) -> bool:
    if products.dtype.kind not in "fc":
        return False
    return bool((np.isinf(products) | (abs(products) < np.finfo(products.dtype).tiny)).any())


def _product(points: NDArray[Any], rows: ReductionAxes) -> _Acc:
    """Multiply each row's points as mantissas and exponents, after a kernel's over- or underflow."""
    own = points.ndim - len(rows.kept_axes + rows.reduced_axes)  # other chunks may bring it back in range
    points = np.moveaxis(points, [own + axis for axis in rows.reduced_axes], range(len(rows.reduced_axes)))
    acc = _split(points.reshape(rows.length, *points.shape[len(rows.reduced_axes) :]))
    while (length := len(acc[0])) > 1:
        half = length // 2
        pairs = _multiply(*(tuple([field[start : start + half] for field in acc]) for start in (0, half)))
        acc = tuple([np.concatenate([new, old[2 * half :]]) for new, old in zip(pairs, acc, strict=True)])
    return tuple([field[0, ...] for field in acc])


def merged(position: int, partials: Sequence[Partial]) -> Partial:
    """Merge the partial reductions of consecutive blocks along the `position`-th reduced axis."""
    with np.errstate(all="ignore"):
        return pairwise(functools.partial(_joined, position), partials)


def _joined(position: int, a: Partial, b: Partial) -> Partial:
    extents = (*a.extents[:position], a.extents[position] + b.extents[position], *a.extents[position + 1 :])
    inner = math.prod(extents[position + 1 :])

    def within_both(acc: _Acc, block: Partial, offset: int) -> _Acc:
        """Convert the flat indices of an argmin or argmax to those of the joined block."""
        if a.name not in ("argmin", "argmax"):
            return acc
        outer, rest = np.divmod(acc[1], max(block.extents[position] * inner, 1))
        return acc[0], (outer * extents[position] + offset) * inner + rest

    accumulators = []
    for first, second in zip(a.accumulators, b.accumulators, strict=True):
        first, second = within_both(first, a, 0), within_both(second, b, a.extents[position])
        both = _RULES[a.name].join(first, second)
        accumulators.append(_chosen(b.counts == 0, first, _chosen(a.counts == 0, second, both)))
    has_masks, is_on_gpu = a.has_masks or b.has_masks, a.is_on_gpu or b.is_on_gpu
    return Partial(a.name, extents, a.counts + b.counts, accumulators, has_masks, is_on_gpu)


def finished(partial: Partial, dtypes: Sequence[np.dtype[Any]]) -> list[Any]:
    """Convert the fully merged partial reduction into the call's results."""
    length = ReductionAxes(partial.extents, Reduction(partial.name, None)).length  # it may have been unknown
    with np.errstate(all="ignore"):
        results = [
            np.asarray(_RULES[partial.name].end(acc, partial.counts)).astype(dtype)
            for acc, dtype in zip(partial.accumulators, dtypes, strict=True)
        ]
    if partial.is_on_gpu:
        import cupy

        return list(map(cupy.asarray, results))
    if partial.has_masks:
        return [with_mask(result, is_all_masked(partial.counts, length)) for result in results]
    return [result[()] for result in results]
