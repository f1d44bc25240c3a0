"""Keeps a long Sum or Product from losing digits to its length.

In float32 the precision pass makes the accumulators float64. In float64 each gets a slot for its error.
"""

from collections.abc import Sequence

from alkajit.ir import Builder, Op, Program, Term
from alkajit.ir.analysis.reach import reached
from alkajit.optimize.rewriting import rewrite
from .double_words import ARITHMETIC, DoubleWord, fenced, finite_or_zero
from .integers import Integers, integer_nodes


def slots_of(loop_operands: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """The initial values and the following ones."""
    count = len(loop_operands) // 2 - 1
    return loop_operands[2 : 2 + count], loop_operands[2 + count :]


def product_loops(program: Program) -> set[int]:
    """The positions of the loops that multiply what they carry."""
    if not program.counters:
        return set()
    carries: list[int | None] = []  # by position: the counter whose carried values it depends on
    counters: set[int | None] = set()
    for node in program.nodes:
        found = next((carries[arg] for arg in node.args if carries[arg] is not None), None)
        factors = node.args[:2] if node.op in (Op.MUL, Op.MULADD) else ()
        counters.update(carries[arg] for arg in factors)
        carries.append(node.args[0] if node.op is Op.CARRIED else None if node.op is Op.LOOP else found)
    return {at for at, node in enumerate(program.nodes) if node.op is Op.LOOP and node.args[0] in counters}


def compensate(program: Program, integers: Integers, is_single: bool) -> Program:
    """Give each loop compensated accumulators.

    A float32 Sum of floats needs none. Its term is fenced, so that only the addition becomes float64.
    """
    if not program.counters:
        return program
    products, whole = product_loops(program), integer_nodes(program, integers)
    error_slots: dict[int, dict[int, int]] = {}  # by the old position of the loop, and by slot

    def adds_integers(loop: int, slot: int) -> bool:
        initial, following = (values[slot] for values in slots_of(program.nodes[loop].args))
        op, args, *_ = program.nodes[following]
        return loop not in products and initial in whole and op is Op.ADD and not whole.isdisjoint(args)

    def result(loop: Term, old_loop: int, slot: int) -> Term:
        value, error = (loop.structure(Op.RESULT, slot=one) for one in (slot, error_slots[old_loop][slot]))
        if adds_integers(old_loop, slot):
            return value.apply(Op.FLOOR) + error.apply(Op.FLOOR)
        # A factor of 0, as 1 - k/10 is at 10, has an error of its own only by rounding.
        return value.lift(0).below(abs(value)).choose(value + finite_or_zero(error), value)

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        node = program.nodes[position]
        if node.op is Op.RESULT and node.number in error_slots[node.args[0]]:
            return result(Term(builder, moved[node.args[0]]), node.args[0], node.number).position
        if node.op is not Op.LOOP:
            return None
        args = [moved[arg] for arg in node.args]
        counter, (initial, following) = Term(builder, args[0]), map(list, slots_of(args))
        slots = error_slots[position] = {}
        factors = _product_steps(counter, following) if position in products and not is_single else {}
        for slot, value in enumerate(following.copy()):
            step = factors.get(slot)
            if position not in products and (addition := _as_addition(Term(builder, value))):
                is_whole, so_far = (
                    adds_integers(position, slot),
                    counter.structure(Op.CARRIED, slot=len(initial)),
                )
                following[slot] = (addition[0] + addition[1]).position
                step = None if is_single and not is_whole else _sum_step(*addition, so_far, is_whole)
            if step:
                slots[slot], following[slot] = len(initial), step.high.position
                initial.append(builder.constant(0))
                following.append(step.low.position)
        return builder.structure(Op.LOOP, [*args[:2], *initial, *following])

    return rewrite(program, rule)


def _as_addition(following: Term) -> tuple[Term, Term] | None:
    """The carried value and the term, if it is their sum."""
    if following.node.op is not Op.ADD:
        return None
    carried, term = sorted(following.operands, key=lambda operand: operand.node.op is not Op.CARRIED)
    return (carried, fenced(term)) if carried.node.op is Op.CARRIED else None


def _sum_step(carried: Term, term: Term, error: Term, is_whole: bool) -> DoubleWord:
    total = fenced(carried + term)
    if is_whole:  # the integer pass turns the last error into the term's low word
        return DoubleWord(total, error + carried.apply(Op.SUM_ERROR, term) + term.apply(Op.SUM_ERROR, 0))
    # This is exact unless the term is the larger, and then it misses no more than the term's own rounding.
    return DoubleWord(total, error + fenced(term - fenced(total - carried)))


def _product_steps(counter: Term, following: Sequence[int]) -> dict[int, DoubleWord]:
    """One pass of a Product in double words, by slot.

    The factors' arithmetic counts too: 1 + x/k**2 drops the same digits of x in pass after pass.
    """
    builder, values = counter.builder, dict[int, DoubleWord]()
    arithmetic = reached(following, lambda at: builder[at].args if builder[at].op in ARITHMETIC else ())
    for position in sorted(arithmetic):
        node, term = builder[position], Term(builder, position)
        if node.op in ARITHMETIC:
            values[position] = ARITHMETIC[node.op](*map(values.__getitem__, node.args))
        elif node.op is Op.CARRIED:
            values[position] = DoubleWord(
                term, counter.structure(Op.CARRIED, slot=len(following) + node.number)
            )
        else:
            values[position] = DoubleWord.of(term)
    return {slot: values[position] for slot, position in enumerate(following)}
