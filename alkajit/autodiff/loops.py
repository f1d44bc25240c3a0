"""Differentiates a loop in forward mode, without a tape: tangents become further loop-carried values.

Each slot gets a tangent for each outside value that it depends on. A reverse pass over the body gives one
iteration's partials. The loop then counts as one operation, so loops nest. The trip count and the continue
condition stay: the derivative is that of the iterations that run.
"""

import functools
import operator
from collections.abc import Callable, Collection

from alkajit.ir import Kind, Op, Term
from alkajit.ir.analysis.reach import reached
from alkajit.ir.loops import Loop, LoopBuilder
from .guards import Adjoint, either
from .partials import EdgePartial, times

# Gives the derivatives of a next value, by the positions of carried values and of values outside the loop.
BodyPartials = Callable[[Term], dict[int, Adjoint]]


def slots_behind(loop: Term, slots: Collection[int]) -> set[int]:
    """The given slots of the loop, and every slot that they depend on, directly or through other slots."""
    builder, parts, found = loop.builder, Loop.of(loop.node.args), set(slots)

    def sources(position: int) -> tuple[int, ...]:
        node = builder[position]
        if node.op is Op.CARRIED and node.args == (parts.counter,):
            found.add(node.number)
            return (parts.next[node.number],)
        return node.args if position > parts.counter else ()

    reached([parts.next[slot] for slot in slots], sources)
    return found


def with_tangents(
    loop: Term, slots: Collection[int], partials_of: BodyPartials, active: Collection[int]
) -> tuple[Term, dict[int, list[EdgePartial]]]:
    """Rebuild the loop to carry these slots' tangents too. Return it and each slot's final partials."""
    old = Loop.of(loop.operands)
    new, next_values = LoopBuilder(old.counter, old.initial), list(old.next)
    slot_at = {new.carried(slot).position: slot for slot in slots}
    partials = {slot: partials_of(old.next[slot]) for slot in sorted(slots)}

    # By slot and outside value: the iterations that read the value, or None if it is an initial value.
    reads: dict[tuple[int, int], Term | None] = {}
    for slot in partials:
        for other in sorted(slots_behind(loop, [slot])):
            for operand, (_, mask) in partials[other].items():
                if operand not in slot_at:
                    where = mask or loop.lift(1, Kind.BOOL)
                    reads[slot, operand] = either(reads.get((slot, operand), where), where)
            if (first := old.initial[other].position) in active:
                reads[slot, first] = None

    tangents = {key: new.add_slot(int(old.initial[key[0]].position == key[1])) for key in reads}
    for slot, operand in tangents:
        terms = [
            times(new.carried(tangents[slot_at[at], operand]), partial.value)
            for at, partial in partials[slot].items()
            if at in slot_at and (slot_at[at], operand) in tangents
        ]
        terms += [partials[slot][operand].value] if operand in partials[slot] else []
        next_values.append(functools.reduce(operator.add, terms or [loop.lift(0)]))

    # A value that no iteration reads must have no effect, even if its own partials are NaN. So a flag notes
    # whether it was read. An input has no partials, and needs none.
    flags: dict[int, int] = {}  # slots, by the position of a condition
    flag_of: dict[tuple[int, int], int] = {}
    for (slot, operand), is_read in reads.items():
        if is_read and operand >= 0 and loop.builder[operand].op is not Op.INPUT:
            if is_read.position not in flags:
                flags[is_read.position] = flag = new.add_slot(0)
                next_values.append(is_read.choose(1, new.carried(flag)))
            flag_of[slot, operand] = flags[is_read.position]

    results = new.finish(old.trip_count, next_values, old.condition)
    edges = {slot: list[EdgePartial]() for slot in slots}
    for key, tangent in tangents.items():
        was_read = loop.lift(0).below(results[flag_of[key]]) if key in flag_of else None
        edges[key[0]].append(EdgePartial(key[1], results[tangent], was_read))
    return results.loop, edges
