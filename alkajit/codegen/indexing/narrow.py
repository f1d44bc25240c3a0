"""Emits a GPU's look-ups with 32-bit indices, behind one test that those suffice.

That halves the work on the indices, and no load has a branch of its own, so all are in flight together.
"""

import functools
import math
from collections.abc import Sequence

from alkajit.codegen.elements import convert
from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.writer import FunctionWriter, Type, Value
from alkajit.ir import Op
from .arithmetic import (
    MIN_LEAF_BITS,
    Exact,
    Indices,
    Leaves,
    LookUp,
    all_of,
    divided_remainder,
    near_remainder,
    small_integer,
    wrapping,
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
    if (bits := indices.leaf_bits(32)) < MIN_LEAF_BITS:
        exact = Exact(indices, leaves)
        return [exact.look_up(one, 0) for one in look_ups]
    found, tests = _narrow_indices(indices, leaves, bits)
    axes = {}
    for axis in dict.fromkeys(axis for one in look_ups for axis in one.table.axes):
        wide = [Number(writer, value) for value in axis]
        axes[axis] = narrow = [number.cast("trunc", "i32") for number in wide]
        tests += [a.cast("sext", "i64").compare("eq", b) for a, b in zip(narrow, wide, strict=True)]
    in_bounds = [
        all_of(*(found[at].compare("ult", axes[axis][0]) for at, axis in one.by_axis)) for one in look_ups
    ]

    def load(one: LookUp, is_inside: bool) -> list[Value]:
        if not is_inside:
            return [Type.of(one.precision).constant(math.nan)]
        address, type = one.table.address, Type.of(one.table.dtype)
        for at, axis in one.by_axis:
            factors = (number.cast("sext", "i64").value for number in (found[at], axes[axis][1]))
            address = writer.advance(address, *factors)
        return [convert(writer, writer.load(type, address), one.table.dtype, one.precision)]

    def path(is_rare: bool) -> list[Value]:
        if is_rare:
            return [_call_exact(writer, indices.behind(one.indices), leaves, one) for one in look_ups]
        if not may_lie_outside:
            return [load(one, True)[0] for one in look_ups]
        return [
            writer.if_else(is_inside.value, functools.partial(load, one))[0]
            for one, is_inside in zip(look_ups, in_bounds, strict=True)
        ]

    is_usual = all_of(*tests, *([] if may_lie_outside else in_bounds))
    return writer.if_else((is_usual ^ 1).value, path, is_unlikely=True)


def _narrow_indices(indices: Indices, leaves: Leaves, bits: int) -> tuple[dict[int, Number], list[Number]]:
    """Emit each node in 32 bits, and the tests under which they are all right."""
    found, tests = dict[int, Number](), list[Number]()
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
            found[position], is_right = near_remainder(a, b)
            tests.append(is_right)
    return found, tests


def _call_exact(writer: FunctionWriter, indices: Indices, leaves: Leaves, one: LookUp) -> Value:
    """Emit a look-up as a call, which keeps its code and its registers out of the kernel."""
    numbers = {position: number for number, position in enumerate(indices.nodes)}
    inner = (node for node in indices.nodes.values() if node.op is not Op.TO_INDEX)
    shape = [(node.op, *map(numbers.get, node.args)) for node in inner]
    key = *shape, *map(numbers.get, [*indices.leaves, *one.indices]), one.table.dtype, one.precision

    def write(inner: FunctionWriter, address: Value, *parameters: Value) -> Value:
        own = {at: Number(inner, value) for at, value in zip(indices.leaves, parameters, strict=False)}
        layout = parameters[len(own) :]
        table = one.table._replace(address=address, axes=list(zip(layout[::2], layout[1::2], strict=True)))
        return Exact(indices, own).look_up(one._replace(table=table), 0)

    arguments = [leaves[at].value for at in indices.leaves] + [
        value for axis in one.table.axes for value in axis
    ]
    return writer.call_helper(key, "look_up", "noinline", write, one.table.address, *arguments)
