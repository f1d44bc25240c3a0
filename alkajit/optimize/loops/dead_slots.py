"""Removes the slots of loops that no output needs, such as those for a Hessian's upper triangle."""

from collections.abc import Sequence

from alkajit.ir import Op, Program, Term
from alkajit.ir.analysis.reach import reached
from alkajit.ir.loops import Loop, carried_sources, loops_of
from alkajit.optimize.rewriting import rewrite


def remove_dead_slots(program: Program) -> Program:
    nodes, loops, sources = program.nodes, loops_of(program), carried_sources(program)
    live: dict[int, set[int]] = {loop.counter: set() for loop in loops.values()}  # slots, by counter

    def needed(position: int) -> Sequence[int]:
        node = nodes[position]
        if node.op is Op.CARRIED:
            live[node.args[0]].add(node.number)
            return sources[position]
        if node.op is Op.RESULT:
            loop, slot = loops[node.args[0]], node.number
            live[loop.counter].add(slot)
            return loop._replace(initial=[loop.initial[slot]], next=[loop.next[slot]]).operands
        return node.args

    reached(program.outputs, needed)
    if all(len(live[loop.counter]) == len(loop.slots) for loop in loops.values()):
        return program
    moved = {at: {slot: new for new, slot in enumerate(sorted(slots))} for at, slots in live.items()}

    def renumbered(position: int, new: Sequence[Term]) -> Term:
        node = nodes[position]
        if node.op is Op.LOOP:
            old = Loop.of([new[arg] for arg in node.args])
            initial, next_values = (
                [row[at] for at in moved[loops[position].counter]] for row in (old.initial, old.next)
            )
            return old.counter.structure(
                Op.LOOP, *old._replace(initial=initial, next=next_values).operands[1:]
            )
        counter = node.args[0] if node.op is Op.CARRIED else loops[node.args[0]].counter
        # A dead slot's node may get any number, as nothing that remains uses it.
        return new[node.args[0]].structure(node.op, slot=moved[counter].get(node.number, 0))

    return rewrite(program, program.positions(Op.CARRIED, Op.LOOP, Op.RESULT), renumbered)
