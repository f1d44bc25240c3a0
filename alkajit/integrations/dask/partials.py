"""Reductions of chunks, and how they merge. They are small, so they lie on the host and NumPy merges them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.codegen.reducers import REDUCERS
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.integrations.abstract_eval import outline_of, sizes_of
from alkajit.integrations.autograd.abstract_call import Shape
from alkajit.integrations.masked import MaskedCall, divided, is_all_masked, with_mask
from alkajit.integrations.wrapper import is_cupy, is_masked
from alkajit.runtime.reduction_axes import Reduction, ReductionAxes

_State = tuple[NDArray[Any], ...]  # each field has the result's shape

_LARGEST_EXPONENT = 2**12  # takes any digits to 0 or infinity


class Partial(NamedTuple):
    """Of a box of points."""

    name: str
    extents: Shape  # of the reduced axes
    counts: NDArray[Any]  # by lane: the points that are not masked. With none, its state means nothing.
    states: list[_State]  # by result
    has_masks: bool
    is_on_gpu: bool


def _widened(values: Any) -> Any:
    return values.astype(np.result_type(values.dtype, np.float64)) if values.dtype.kind in "fc" else values


def _add(a: _State, b: _State) -> _State:
    """Totals, and what their roundings lost, by Knuth's two-sum."""
    total = a[0] + b[0]
    taken = total - a[0]
    return total, a[1] + b[1] + ((a[0] - (total - taken)) + (b[0] - taken))


def _total(state: _State) -> Any:
    return state[0] + np.nan_to_num(state[1], nan=0, posinf=0, neginf=0)


def _times_power_of_two(digits: Any, exponents: Any) -> Any:
    scaled = np.array(digits)
    clipped = np.clip(exponents, -_LARGEST_EXPONENT, _LARGEST_EXPONENT).astype(np.int32)
    for part in (scaled.real, scaled.imag) if scaled.dtype.kind == "c" else (scaled,):
        np.ldexp(part, clipped, out=part)
    return scaled


def _split(values: Any) -> _State:
    """Digits and exponents."""
    values = np.asarray(values, np.result_type(values.dtype, np.float64))
    exponents = np.frexp(np.maximum(abs(values.real), abs(values.imag)))[1].astype(np.int64)
    return _times_power_of_two(values, -exponents), exponents


def _multiply(a: _State, b: _State) -> _State:
    digits, exponents = _split(a[0] * b[0])
    return digits, exponents + a[1] + b[1]


def _norm(a: _State, b: _State) -> _State:
    return (np.where(np.isnan(a[0]) | np.isnan(b[0]), np.nan, np.hypot(a[0], b[0])),)


def _first_extreme(is_better: np.ufunc, a: _State, b: _State) -> _State:
    """Values and indices. NaN beats every number, and a lower index wins a tie."""
    is_earlier, a_is_nan, b_is_nan = b[1] < a[1], a[0] != a[0], b[0] != b[0]
    b_wins = np.where(b[0] == a[0], is_earlier, is_better(b[0], a[0]))
    return _chosen(np.where(a_is_nan, b_is_nan & is_earlier, b_is_nan | b_wins), b, a)


def _chosen(condition: Any, if_true: _State, if_false: _State) -> _State:
    return tuple([np.where(condition, *pair) for pair in zip(if_true, if_false, strict=True)])


class _Row(NamedTuple):
    kernels: tuple[str, ...]  # the reductions that a chunk runs
    join: Callable[[_State, _State], _State]
    start: Callable[..., _State] = lambda *results: results
    end: Callable[[_State, NDArray[Any]], Any] = lambda state, counts: state[-1]


def _by(name: str, join: np.ufunc) -> _Row:
    return _Row((name,), lambda a, b: (join(a[0], b[0]),))


_SUM = _Row(("sum",), _add, lambda one: (_widened(one), np.zeros_like(one)), lambda state, _: _total(state))
_ROWS = {
    "sum": _SUM,
    "mean": _SUM._replace(end=lambda state, counts: divided(_total(state), counts)),
    "prod": _Row(("prod",), _multiply, _split, lambda state, _: _times_power_of_two(*state)),
    "norm": _Row(("norm",), _norm, lambda one: (_widened(one),)),
    "min": _by("min", np.minimum),
    "max": _by("max", np.maximum),
    "argmin": _Row(("min", "argmin"), functools.partial(_first_extreme, np.less)),
    "argmax": _Row(("max", "argmax"), functools.partial(_first_extreme, np.greater)),
    "any": _by("any", np.logical_or),
    "all": _by("all", np.logical_and),
}


def of_chunk(task: FlatFunction, values: Sequence[Any]) -> Partial:
    assert task.reduction
    name, row = task.reduction.name, _ROWS[task.reduction.name]
    summing = task.reducing(task.reduction._replace(name="sum"))  # since a chunk may be empty
    masked = MaskedCall(summing, values) if any(map(is_masked, values)) else None
    sizes = sizes_of(summing, values)
    lanes, runs = sizes.lanes, []
    for kernel in row.kernels:
        reducing = task.reducing(task.reduction._replace(name=kernel))
        if not lanes.length and REDUCERS[kernel].needs_points:
            forms = outline_of(reducing, values)[0].results
            results = [np.zeros(form.shape + lanes.shape, form.dtype) for form in forms]
        else:
            results = masked.reduced(reducing) if masked else reducing(values)
        runs.append(list(map(_on_host, results)))
    with np.errstate(all="ignore"):
        states = list(map(row.start, *runs))
        if name == "prod" and lanes.length and any(map(_may_be_out_of_range, runs[0])):
            points = map(_on_host, task.reducing(None)(values))
            states = [_product(np.ma.filled(one, 1), lanes) for one in points]
    counts = masked.counts if masked else np.full(lanes.shape, lanes.length)
    return Partial(name, lanes.reduced(sizes.shape), counts, states, bool(masked), any(map(is_cupy, values)))


def _on_host(result: Any) -> Any:
    return result.get() if is_cupy(result) else np.asanyarray(result)


def _may_be_out_of_range(products: NDArray[Any]) -> bool:
    if products.dtype.kind not in "fc":
        return False
    return bool((np.isinf(products) | (abs(products) < np.finfo(products.dtype).tiny)).any())


def _product(points: NDArray[Any], lanes: ReductionAxes) -> _State:
    """Of stored values, where the kernel's result has lost its exponent. Other chunks may make up for it."""
    own = points.ndim - len(lanes.kept_axes + lanes.reduced_axes)
    points = np.moveaxis(points, [own + axis for axis in lanes.reduced_axes], range(len(lanes.reduced_axes)))
    state = _split(points.reshape(lanes.length, *points.shape[len(lanes.reduced_axes) :]))
    while (length := len(state[0])) > 1:
        half = length // 2
        pairs = _multiply(*(tuple([field[start : start + half] for field in state]) for start in (0, half)))
        state = tuple([np.concatenate([new, old[2 * half :]]) for new, old in zip(pairs, state, strict=True)])
    return tuple([field[0, ...] for field in state])


def merged(place: int, partials: Sequence[Partial]) -> Partial:
    """Of boxes that follow each other along the reduced axis with this number among the reduced ones."""
    with np.errstate(all="ignore"):
        while len(partials) > 1:
            pairs = map(functools.partial(_joined, place), partials[::2], partials[1::2])
            partials = [*pairs, *partials[len(partials) // 2 * 2 :]]
    return partials[0]


def _joined(place: int, a: Partial, b: Partial) -> Partial:
    extents = (*a.extents[:place], a.extents[place] + b.extents[place], *a.extents[place + 1 :])
    inner = math.prod(extents[place + 1 :])

    def within_both(state: _State, box: Partial, offset: int) -> _State:
        """Its flattened indices, if it has any, now count in the joined box."""
        if a.name not in ("argmin", "argmax"):
            return state
        outer, rest = np.divmod(state[1], max(box.extents[place] * inner, 1))
        return state[0], (outer * extents[place] + offset) * inner + rest

    states = []
    for first, second in zip(a.states, b.states, strict=True):
        first, second = within_both(first, a, 0), within_both(second, b, a.extents[place])
        both = _ROWS[a.name].join(first, second)
        states.append(_chosen(b.counts == 0, first, _chosen(a.counts == 0, second, both)))
    counts = a.counts + b.counts
    return Partial(a.name, extents, counts, states, a.has_masks or b.has_masks, a.is_on_gpu or b.is_on_gpu)


def finished(partial: Partial, dtypes: Sequence[np.dtype[Any]]) -> list[Any]:
    length = ReductionAxes(partial.extents, Reduction(partial.name, None)).length  # it may have been unknown
    with np.errstate(all="ignore"):
        results = [
            np.asarray(_ROWS[partial.name].end(state, partial.counts)).astype(dtype)
            for state, dtype in zip(partial.states, dtypes, strict=True)
        ]
    if partial.is_on_gpu:
        import cupy

        return list(map(cupy.asarray, results))
    if partial.has_masks:
        return [with_mask(result, is_all_masked(partial.counts, length)) for result in results]
    return [result[()] for result in results]
