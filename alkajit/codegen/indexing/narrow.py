"""Emits a GPU's look-ups with 32-bit indices, behind one test that those suffice.

That halves the work on the indices, and no load has a branch of its own, so all are in flight together.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from alkajit.codegen.elements import convert
from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.values import I32, ONE, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.ir import Op
from .arithmetic import (
    MIN_LEAF_BITS,
    Indices,
    Leaves,
    LookUp,
    all_of,
    divided_remainder,
    near_remainder,
    small_integer,
    wrapping,
)
from .exact import Template

_SLOT_BYTES = 8


def suits_narrowing(indices: Indices, look_ups: Sequence[LookUp]) -> bool:
    """Whether `load_narrow` applies and pays. A plain gather, whose leaves serve once each, gains nothing."""
    return (
        all(one.table.is_small for one in look_ups)
        and indices.are_shared
        and indices.leaf_bits(32) >= MIN_LEAF_BITS
    )


def load_narrow(
    writer: FunctionWriter,
    indices: Indices,
    leaves: Leaves,
    look_ups: Sequence[LookUp],
    may_lie_outside: bool,
) -> list[Value]:
    """Emit a batch of scalar look-ups.

    An index out of bounds fails the test too, unless `may_lie_outside`, as under a boundary condition.
    """
    found, tests, limits = _narrow_indices(indices, leaves)

    def narrow(value: Value) -> Number:
        return Number(writer, value).cast("trunc", "i32")

    for at, axis in dict.fromkeys(pair for one in look_ups for pair in one.by_axis if not may_lie_outside):
        limits[at] = limits[at].intrinsic("umin", narrow(axis[0])) if at in limits else narrow(axis[0])
    tests += [found[at].compare("ult", limit) for at, limit in limits.items()]

    def load(one: LookUp) -> Value:
        dtype = one.table.dtype
        shift = dtype.itemsize.bit_length() - 1
        offsets = [found[at] * narrow(writer.binary("ashr", axis[1], shift)) for at, axis in one.by_axis]
        offset = sum(offsets[1:], offsets[0])
        is_outside = offset.of(Type("i1").constant(0))
        if may_lie_outside:  # reading the first element instead is faster than a branch
            is_outside = all_of(*(found[at].compare("ult", narrow(axis[0])) for at, axis in one.by_axis)) ^ 1
        offset = offset.where(is_outside, 0).cast("sext", "i64")
        element = writer.load(Type.of(dtype), writer.advance(one.table.address, offset.value, dtype.itemsize))
        return offset.of(convert(writer, element, dtype, one.precision)).where(is_outside, math.nan).value

    def path(is_rare: bool) -> list[Value]:
        return _load_in_turn(writer, indices, leaves, look_ups) if is_rare else list(map(load, look_ups))

    return writer.if_else((all_of(*tests) ^ 1).value, path, is_unlikely=True)


def _narrow_indices(
    indices: Indices, leaves: Leaves
) -> tuple[dict[int, Number], list[Number], dict[int, Number]]:
    """Emit each node in 32 bits. They are right if the tests pass, and remainders are below their limits."""
    found, tests, limits = dict[int, Number](), list[Number](), dict[int, Number]()
    bits = indices.leaf_bits(32)
    for position, (op, args, *_) in indices.nodes.items():
        if op is Op.TO_INDEX:
            found[position], is_small = small_integer(leaves[position], bits, "i32")
            tests += [] if position in indices.constants else [is_small]
            continue
        a, b = found[args[0]], found[args[-1]]
        if op is not Op.INDEX_MOD:
            found[position] = wrapping(op, a, b)
        elif indices.constants.get(args[1]):  # which takes only a multiplication
            found[position] = divided_remainder(a, b)
        else:
            found[position], limits[position] = near_remainder(a, b)
    return found, tests, limits


def _load_in_turn(
    writer: FunctionWriter, indices: Indices, leaves: Leaves, look_ups: Sequence[LookUp]
) -> list[Value]:
    """Emit look-ups for any values. Those of one form share a loop, which passes their values through memory.

    Straight-line code or calls would double the registers of the whole kernel.
    """
    forms, templates = (
        defaultdict[object, list[int]](list),
        [Template(indices, leaves, one) for one in look_ups],
    )
    for number, template in enumerate(templates):
        forms[template.key].append(number)
    places = {number: place for place, number in enumerate(itertools.chain(*forms.values()))}
    slots = writer.stack_memory(_SLOT_BYTES * len(look_ups), f"slots{len(writer.lines)}")
    # This is 1, as a small table is not empty. Knowing that, ptxas would unroll even against a pragma.
    step = writer.cast("trunc", writer.intrinsic("umin", look_ups[0].table.axes[0][0], ONE), I32)

    for first, *others in forms.values():
        start = places[first]
        with writer.loop(
            I32.constant(start), I32.constant(start + 1 + len(others)), step, may_unroll=False
        ) as loop:
            chosen = templates[first].operands
            for number in others:
                is_due = writer.compare("eq", loop.index, I32.constant(places[number]))
                chosen = [
                    writer.select(is_due, *pair)
                    for pair in zip(templates[number].operands, chosen, strict=True)
                ]
            value = templates[first].emit(writer, *chosen)
            writer.store(writer.advance(slots, loop.index, _SLOT_BYTES), value)
    addresses = (writer.offset(slots, I32.constant(_SLOT_BYTES * places[n])) for n in range(len(look_ups)))
    return [
        writer.load(Type.of(one.precision), address, align=_SLOT_BYTES)
        for one, address in zip(look_ups, addresses, strict=True)
    ]
