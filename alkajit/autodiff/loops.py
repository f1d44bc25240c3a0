"""A loop keeps no tape. Beside each value it carries that value's derivatives by all that its body reads.

Each pass's share of them comes from a sweep of the body. The loop then counts as one operation with those
slopes, so loops nest.
"""

import functools
import operator
from collections.abc import Callable, Collection

from alkajit.ir import Kind, Op, Term
from .guards import Partial, either
from .partials import EdgePartial, times

# Gives the derivatives of what a pass leaves, by the carried values and by what lies outside the loop.
Step = Callable[[Term], dict[int, Partial]]


def slots_behind(loop: Term, slots: Collection[int]) -> set[int]:
    """These, and the others whose carried values they are made from."""
    args = loop.node.args
    counter, following = args[0], args[len(args) // 2 + 1 :]
    found, pending, seen = set(slots), [following[slot] for slot in slots], set()
    while pending:
        if (position := pending.pop()) > counter and position not in seen:
            seen.add(position)
            node = loop.builder[position]
            pending += node.args
            if node.op is Op.CARRIED and node.args[0] == counter:
                found.add(node.number)
                pending.append(following[node.number])
    return found


class _Carrier:
    """A loop to which slots are being added."""

    def __init__(self, loop: Term) -> None:
        self._counter, self._count, *values = loop.operands
        self.initial, self.following = values[: len(values) // 2], values[len(values) // 2 :]

    def add_slot(self, first: float) -> int:
        for values in (self.initial, self.following):
            values.append(self._counter.lift(first))
        return len(self.initial) - 1

    def carried(self, slot: int) -> Term:
        return self._counter.structure(Op.CARRIED, slot=slot)

    def finish(self) -> Term:
        return self._counter.structure(Op.LOOP, self._count, *self.initial, *self.following)


def with_derivatives(
    loop: Term, slots: Collection[int], step: Step, active: Collection[int]
) -> tuple[Term, dict[int, list[EdgePartial]]]:
    """The longer loop, and the links of these slots' results."""
    carrier = _Carrier(loop)
    slot_at = {carrier.carried(slot).position: slot for slot in slots}
    steps = {slot: step(carrier.following[slot]) for slot in sorted(slots)}

    reads: dict[tuple[int, int], Term | None] = {}  # by slot and operand: in which passes, or None before all
    for slot in steps:
        for other in sorted(slots_behind(loop, [slot])):
            for operand, (_, reached) in steps[other].items():
                if operand not in slot_at:
                    where = reached or loop.lift(1, Kind.BOOL)
                    reads[slot, operand] = either(reads.get((slot, operand), where), where)
            if (first := carrier.initial[other].position) in active:
                reads[slot, first] = None

    added = {key: carrier.add_slot(int(carrier.initial[key[0]].position == key[1])) for key in reads}
    for (slot, operand), new in added.items():
        terms = [
            times(carrier.carried(added[slot_at[at], operand]), partial.value)
            for at, partial in steps[slot].items()
            if at in slot_at and (slot_at[at], operand) in added
        ]
        terms += [steps[slot][operand].value] if operand in steps[slot] else []
        carrier.following[new] = functools.reduce(operator.add, terms or [loop.lift(0)])

    # What no pass reads must have no effect, though its own slopes be NaN. An input has none.
    flags: dict[int, int] = {}
    flagged: dict[tuple[int, int], int] = {}
    for (slot, operand), passes in reads.items():
        if passes and operand >= 0 and loop.builder[operand].op is not Op.INPUT:
            if passes.position not in flags:
                flags[passes.position] = new = carrier.add_slot(0)
                carrier.following[new] = passes.choose(1, carrier.carried(new))
            flagged[slot, operand] = flags[passes.position]

    longer, links = carrier.finish(), {slot: list[EdgePartial]() for slot in slots}
    result = functools.partial(longer.structure, Op.RESULT)
    for key, new in added.items():
        was_read = loop.lift(0).below(result(slot=flagged[key])) if key in flagged else None
        links[key[0]].append(EdgePartial(key[1], result(slot=new), was_read))
    return longer, links
