"""Keeps a long Sum or Product from losing digits to its length.

In float32 the precision pass makes the accumulators float64. In float64 each gets a slot for its error.
"""

from collections.abc import Sequence

from ..ir import Builder, Op, Program, Term
from ..ir.reach import reached
from .double_words import ARITHMETIC, DoubleWord, fenced, finite_or_zero
from .rewriting import rewrite


def slots_of(loop_operands: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """The initial values and the following ones."""
    count = len(loop_operands) // 2 - 1
    return loop_operands[2 : 2 + count], loop_operands[2 + count :]


def product_loops(program: Program) -> set[int]:
    """The positions of the loops that multiply what they carry."""
    carries: list[int | None] = []  # by position: the counter whose carried values it depends on
    counters: set[int | None] = set()
    for node in program.nodes:
        found = next((carries[arg] for arg in node.args if carries[arg] is not None), None)
        factors = node.args[:2] if node.op in (Op.MUL, Op.MULADD) else ()
        counters.update(carries[arg] for arg in factors)
        carries.append(node.args[0] if node.op is Op.CARRIED else None if node.op is Op.LOOP else found)
    return {at for at, node in enumerate(program.nodes) if node.op is Op.LOOP and node.args[0] in counters}


def isolate_terms(program: Program) -> Program:
    """Each pass of a Sum then adds one finished term, and only that addition needs float64."""
    products = product_loops(program)

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        node = program.nodes[position]
        if node.op is not Op.LOOP or position in products:
            return None
        args = [moved[arg] for arg in node.args]
        initial, following = slots_of(args)
        steps = [_as_addition(Term(builder, value)) for value in following]
        sums = [
            (step[0] + step[1]).position if step else old for step, old in zip(steps, following, strict=True)
        ]
        return builder.structure(Op.LOOP, [*args[:2], *initial, *sums])

    return rewrite(program, rule) if program.counters else program


def compensate(program: Program) -> Program:
    products = product_loops(program)
    error_slots: dict[int, dict[int, int]] = {}  # by the old position of the loop, and by slot

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        node = program.nodes[position]
        if node.op is Op.RESULT and node.number in (slots := error_slots[node.args[0]]):
            loop = Term(builder, moved[node.args[0]])
            value, error = (loop.structure(Op.RESULT, slot=one) for one in (node.number, slots[node.number]))
            # A factor of 0, as 1 - k/10 is at 10, has an error of its own only by rounding.
            return value.lift(0).below(abs(value)).choose(value + finite_or_zero(error), value).position
        if node.op is not Op.LOOP:
            return None
        counter, count, *_ = args = [moved[arg] for arg in node.args]
        initial, following = map(list, slots_of(args))
        pairs = (_product_steps if position in products else _sum_steps)(Term(builder, counter), following)
        error_slots[position] = {}
        for slot, pair in pairs.items():
            error_slots[position][slot] = len(initial)
            following[slot] = pair.high.position
            initial.append(builder.constant(0))
            following.append(pair.low.position)
        return builder.structure(Op.LOOP, [counter, count, *initial, *following])

    return rewrite(program, rule) if program.counters else program


def _as_addition(following: Term) -> tuple[Term, Term] | None:
    """The carried value and the term, if it is their sum."""
    if following.node.op is not Op.ADD:
        return None
    carried, term = sorted(following.operands, key=lambda operand: operand.node.op is not Op.CARRIED)
    return (carried, fenced(term)) if carried.node.op is Op.CARRIED else None


def _sum_steps(counter: Term, following: Sequence[int]) -> dict[int, DoubleWord]:
    """The error is exact unless the term is the larger, and then it misses no more than the term's own."""
    steps: dict[int, DoubleWord] = {}
    for slot, value in enumerate(following):
        if addition := _as_addition(Term(counter.builder, value)):
            carried, term = addition
            total, so_far = (
                fenced(carried + term),
                counter.structure(Op.CARRIED, slot=len(following) + len(steps)),
            )
            steps[slot] = DoubleWord(total, so_far + fenced(term - fenced(total - carried)))
    return steps


def _product_steps(counter: Term, following: Sequence[int]) -> dict[int, DoubleWord]:
    """The factors' arithmetic counts too: 1 + x/k**2 drops the same digits of x in pass after pass."""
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
