"""Whether a form that is equal over the reals also serves in floating point.

An e-graph forgets which side of an identity was the accurate one. So the two forms are followed down to the
values that they share. Those then take every size and sign, and the forms' bounds of error are compared.
Probes can miss the place where a sum cancels, so the new form may have no sum of its own that could.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Kind, Node, Op
from alkajit.ir.analysis.error_bounds import FUNCTIONS, Floats, Mask, with_error
from alkajit.ir.analysis.ranges import Range
from alkajit.ir.analysis.reach import reached
from .dag import Draft

_PROBES = 4096
_MOST_NODES, _MOST_SHARED = 48, 6
# A bound may grow so many times, or to so many roundings of the value. A library function counts as two.
_MOST_GROWTH, _HARMLESS_ROUNDINGS = 1.5, 5.25
_FEWEST_TELLING = _PROBES // 32
_LARGEST_ORDINARY = {4: 1e34, 8: 1e300}  # by the bytes of a number
_OPENED = {Op.MULADD, *(op for op in FUNCTIONS if op.spec.result is Kind.REAL)} - {Op.SELECT, Op.FMA}


class _Outcome(NamedTuple):
    values: Floats
    bounds: Floats  # of their errors
    is_ordinary: Mask  # no arithmetic on the way left the range
    saw_infinity: Mask
    cancelling: set[int]  # the sums whose terms are rounded, and may have opposite signs


def serves(
    draft: Draft,
    old: int,
    new: int,
    range_of: Callable[[int], Range],
    dtype: np.dtype[Any],
    keeps_infinities: bool,
) -> bool:
    """Whether the node at `new` is about as accurate as that at `old`, and is finite or NaN where that is."""
    if (shared := _cut(draft, old, new)) is None:
        return False
    probes = {at: _within(range_of(at), row) for at, row in zip(shared, _probes(dtype), strict=False)}
    with np.errstate(all="ignore"):
        before, after = (_evaluated(draft.nodes, root, probes, dtype) for root in (old, new))
        few_roundings = _HARMLESS_ROUNDINGS * np.finfo(dtype).epsneg.item() * abs(before.values)
        allowed = np.fmax(_MOST_GROWTH * before.bounds, few_roundings) + 1 / _LARGEST_ORDINARY[dtype.itemsize]
        # A bound that is NaN has met an infinity. The values must then agree by themselves.
        is_close = ~(after.bounds > allowed) & (abs(after.values - before.values) <= 4 * allowed)
    if after.cancelling - before.cancelling:
        return False
    stays_huge = np.sign(after.values) == np.sign(before.values)
    if not keeps_infinities:
        stays_huge |= np.isinf(before.values) & np.isnan(after.values)
    holds = np.select(
        [np.isnan(before.values), abs(before.values) > _LARGEST_ORDINARY[dtype.itemsize]],
        [np.isnan(after.values) | before.saw_infinity, stays_huge],
        is_close & np.isfinite(after.values),
    )
    telling = before.is_ordinary & (before.bounds < abs(before.values) / 2**10)
    return bool(holds[before.is_ordinary].all() and telling.sum() >= _FEWEST_TELLING)


def _cut(draft: Draft, old: int, new: int) -> list[int] | None:
    """The values that both forms start from. None is an operand of another."""
    nodes, opened = draft.nodes, set[int]()
    while len(opened) <= _MOST_NODES:
        sides = [reached([root], lambda at: nodes[at].args if at in opened else ()) for root in (old, new)]
        first, second = ({at for at in side - opened if nodes[at].constant is None} for side in sides)
        ends = first | second
        unsettled = first ^ second | {at for at in ends if not ends.isdisjoint(nodes[at].args)}
        if not unsettled:
            is_allowed = len(ends) <= _MOST_SHARED and not _has_plain_sum(nodes, sides[0] & opened)
            return sorted(ends) if is_allowed else None
        if not (openable := {at for at in unsettled if nodes[at].op in _OPENED}):
            return None
        # What lies below another end may yet be reached from there.
        opened.add(max(openable - draft.below(arg for at in openable for arg in nodes[at].args)))
    return None


def _has_plain_sum(nodes: Sequence[Node], form: set[int]) -> bool:
    """Such as x - y + z. Its order is promised, since it may be what makes it exact."""

    def terms(position: int) -> set[int]:
        found = reached(nodes[position].args, lambda at: nodes[at].args if nodes[at].op is Op.NEG else ())
        return found if nodes[position].op is Op.ADD else set()

    inner_sums = {term for at in form for term in terms(at) if term in form and nodes[term].op is Op.ADD}
    return any(all(nodes[term].op not in (Op.MUL, Op.DIV) for term in terms(at)) for at in inner_sums)


def _evaluated(nodes: Sequence[Node], root: int, probes: dict[int, Floats], dtype: np.dtype[Any]) -> _Outcome:
    known = {at: (values, np.zeros(_PROBES)) for at, values in probes.items()}
    is_ordinary, cancelling, pending = np.ones(_PROBES, bool), set(), [root]
    rounding, largest = np.finfo(dtype).epsneg.item(), _LARGEST_ORDINARY[dtype.itemsize]

    def step(op: Op, *operands: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
        values, errors = zip(*operands, strict=True)
        value, error = with_error(op, values, errors, rounding * (2 if op.spec.libm_name else 1), 0)
        if op is Op.ADD and ((np.prod(np.sign(values), axis=0) < 0) & (errors[0] + errors[1] > 0)).any():
            cancelling.add(position)
        if op in (Op.MUL, Op.DIV, Op.POW):
            had_room = (np.isfinite(values) & np.not_equal(values, 0)).all(axis=0)
            is_ordinary[had_room & ((abs(value) > largest) | (abs(value) < 1 / largest))] = False
        return value.astype(dtype).astype(float), error

    while pending:
        if (position := pending.pop()) in known:
            continue
        op, args, *_ = node = nodes[position]
        if missing := [arg for arg in args if arg not in known]:
            pending += [position, *missing]
        elif node.constant is not None:
            value = np.full(_PROBES, node.constant.rounded(dtype))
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
def _probes(dtype: np.dtype[Any]) -> Floats:
    """A row for each shared value."""
    rng, shape = np.random.default_rng(0), (_MOST_SHARED, _PROBES)
    widest = np.log10(_LARGEST_ORDINARY[dtype.itemsize])
    decades = rng.choice([0.5, 1, 3, 9, widest / 2, widest], _PROBES)
    values = 10 ** (rng.uniform(-1, 1, shape) * decades)

    def mixed_in(others: Floats, shares: list[float]) -> Floats:
        """Each probe takes one of these shares of its values from the others."""
        return np.where(rng.random(shape) < rng.choice(shares, _PROBES), others, values)

    # Cancellation comes where values are near each other, or near 1.
    nearness = 1 + rng.choice([-1, 0, 1], shape) * 10 ** rng.uniform(-6, -1, shape)
    values = mixed_in(np.where(rng.random(shape) < 0.5, 1, values[0]) * nearness, [0, 0, 0.5, 1])
    values = mixed_in(rng.choice([0, 0, 0, np.inf, np.nan], shape), [0, 0, 0, 0, 0.2, 0.7])
    return mixed_in(-values, [0, 0.5]).astype(dtype).astype(float)
