"""Checks on sample points that a replacement, equal over the reals, is as accurate in floating point.

An e-graph forgets which side of an identity was the accurate one. So both forms are traced down to their
common operands, which then take values of every size and sign, and the error bounds are compared. Samples can
miss the place where a sum cancels, so the new form may not add a sum that could cancel.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Kind, Node, Op
from alkajit.ir.analysis.error_bounds import FUNCTIONS, Floats, Mask, with_error
from alkajit.ir.analysis.ranges import Range
from alkajit.ir.analysis.reach import reached
from alkajit.optimize.rewriting import post_order
from .dag import MutableDag

_SAMPLES = 4096
_MAX_NODES, _MAX_SHARED = 48, 6
# The error bound may grow by this factor, or up to this many roundings. A libm call counts as two.
_MAX_GROWTH, _HARMLESS_ROUNDINGS = 1.5, 5.25
_MIN_INFORMATIVE = _SAMPLES // 32
_MAX_ORDINARY = {4: 1e34, 8: 1e300}  # by item size
_EXPANDABLE = {Op.MULADD, *(op for op in FUNCTIONS if op.spec.result is Kind.REAL)} - {Op.SELECT, Op.FMA}


class _Outcome(NamedTuple):
    """The values of one subexpression at the sample points, with their error bounds."""

    values: Floats
    bounds: Floats
    is_ordinary: Mask  # no intermediate result left the range
    saw_infinity: Mask
    cancelling: set[int]  # the sums whose terms are rounded, and may have opposite signs


def is_safe_replacement(
    dag: MutableDag, old: int, new: int, dtype: np.dtype[Any], keeps_infinities: bool
) -> bool:
    """Whether `new` is about as accurate as `old` on sample points, and is finite or NaN where `old` is."""
    if (shared := _cut(dag, old, new)) is None:
        return False
    points = zip(shared, _sample_points(dtype), strict=False)
    samples = {at: _within(dag.range_of(at), values) for at, values in points}
    with np.errstate(all="ignore"):
        before, after = (_evaluate(dag.nodes, root, samples, dtype) for root in (old, new))
        few_roundings = _HARMLESS_ROUNDINGS * np.finfo(dtype).epsneg.item() * abs(before.values)
        allowed = np.fmax(_MAX_GROWTH * before.bounds, few_roundings) + 1 / _MAX_ORDINARY[dtype.itemsize]
        # A NaN bound comes from an infinity. The values themselves must then agree.
        is_close = ~(after.bounds > allowed) & (abs(after.values - before.values) <= 4 * allowed)
    if after.cancelling - before.cancelling:
        return False
    stays_huge = np.sign(after.values) == np.sign(before.values)
    if not keeps_infinities:
        stays_huge |= np.isinf(before.values) & np.isnan(after.values)
    holds = np.select(
        [np.isnan(before.values), abs(before.values) > _MAX_ORDINARY[dtype.itemsize]],
        [np.isnan(after.values) | before.saw_infinity, stays_huge],
        is_close & np.isfinite(after.values),
    )
    informative = before.is_ordinary & (before.bounds < abs(before.values) / 2**10)
    return bool(holds[before.is_ordinary].all() and informative.sum() >= _MIN_INFORMATIVE)


def _cut(dag: MutableDag, old: int, new: int) -> list[int] | None:
    """Find a set of shared nodes to treat as the inputs of both `old` and `new`, or None if there is none."""
    nodes, expanded = dag.nodes, set[int]()
    while len(expanded) <= _MAX_NODES:
        sides = [reached([root], lambda at: nodes[at].args if at in expanded else ()) for root in (old, new)]
        first, second = ({at for at in side - expanded if nodes[at].constant is None} for side in sides)
        ends = first | second
        unsettled = first ^ second | {at for at in ends if not ends.isdisjoint(nodes[at].args)}
        if not unsettled:
            is_allowed = len(ends) <= _MAX_SHARED and not _has_exact_sum(nodes, sides[0] & expanded)
            return sorted(ends) if is_allowed else None
        if not (expandable := {at for at in unsettled if nodes[at].op in _EXPANDABLE}):
            return None
        # Expand only a topmost node, since the others may still be reached from it.
        expanded.add(max(expandable - dag.below(arg for at in expandable for arg in nodes[at].args)))
    return None


def _has_exact_sum(nodes: Sequence[Node], form: set[int]) -> bool:
    """Whether `form` has a sum like (x - y) + z, whose inner sum may be exact, so that its order matters."""

    def terms(position: int) -> set[int]:
        found = reached(nodes[position].args, lambda at: nodes[at].args if nodes[at].op is Op.NEG else ())
        return found if nodes[position].op is Op.ADD else set()

    inner_sums = {term for at in form for term in terms(at) if term in form and nodes[term].op is Op.ADD}
    return any(all(nodes[term].op not in (Op.MUL, Op.DIV) for term in terms(at)) for at in inner_sums)


def _evaluate(nodes: Sequence[Node], root: int, samples: dict[int, Floats], dtype: np.dtype[Any]) -> _Outcome:
    known = {at: (values, np.zeros(_SAMPLES)) for at, values in samples.items()}
    is_ordinary, cancelling = np.ones(_SAMPLES, bool), set()
    rounding, largest = np.finfo(dtype).epsneg.item(), _MAX_ORDINARY[dtype.itemsize]

    def step(op: Op, *operands: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
        values, errors = zip(*operands, strict=True)
        value, error = with_error(op, values, errors, rounding * (2 if op.spec.libm_name else 1), 0)
        if op is Op.ADD and ((np.prod(np.sign(values), axis=0) < 0) & (errors[0] + errors[1] > 0)).any():
            cancelling.add(position)
        if op in (Op.MUL, Op.DIV, Op.POW):
            had_room = (np.isfinite(values) & np.not_equal(values, 0)).all(axis=0)
            is_ordinary[had_room & ((abs(value) > largest) | (abs(value) < 1 / largest))] = False
        return value.astype(dtype).astype(float), error

    for position in post_order([root], lambda at: () if at in samples else nodes[at].args):
        if position in samples:
            continue
        op, args, *_ = node = nodes[position]
        if node.constant is not None:
            value = np.full(_SAMPLES, node.constant.rounded(dtype))
            known[position] = value, abs(value) * rounding * (node.constant.bits > np.finfo(dtype).nmant + 1)
        elif op is Op.MULADD:  # some processors round twice
            known[position] = step(Op.ADD, step(Op.MUL, known[args[0]], known[args[1]]), known[args[2]])
        else:
            known[position] = step(op, *(known[arg] for arg in args))
    saw_infinity = np.asarray(np.isinf([value for value, _ in known.values()]).any(axis=0))
    return _Outcome(*known[root], is_ordinary, saw_infinity, cancelling)


def _within(bounds: Range, values: Floats) -> Floats:
    signed = abs(values) if bounds.low >= 0 else -abs(values) if bounds.high <= 0 else values
    return np.clip(signed, bounds.low, bounds.high)


@functools.cache
def _sample_points(dtype: np.dtype[Any]) -> Floats:
    """Generate the sample points, with one row for each common operand."""
    rng, shape = np.random.default_rng(0), (_MAX_SHARED, _SAMPLES)
    widest = np.log10(_MAX_ORDINARY[dtype.itemsize])
    decades = rng.choice([0.5, 1, 3, 9, widest / 2, widest], _SAMPLES)
    values = 10 ** (rng.uniform(-1, 1, shape) * decades)

    def mixed_in(others: Floats, fractions: list[float]) -> Floats:
        """Replace random values by `others`. Each sample picks its probability from `fractions`."""
        return np.where(rng.random(shape) < rng.choice(fractions, _SAMPLES), others, values)

    # Cancellation comes where values are near each other, or near 1.
    nearness = 1 + rng.choice([-1, 0, 1], shape) * 10 ** rng.uniform(-6, -1, shape)
    values = mixed_in(np.where(rng.random(shape) < 0.5, 1, values[0]) * nearness, [0, 0, 0.5, 1])
    values = mixed_in(rng.choice([0, 0, 0, np.inf, np.nan], shape), [0, 0, 0, 0, 0.2, 0.7])
    return mixed_in(-values, [0, 0.5]).astype(dtype).astype(float)
