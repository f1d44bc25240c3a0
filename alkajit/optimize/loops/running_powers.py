"""Carries each power of the counter from one iteration to the next, in place of a call of `pow`.

This serves the loops that are no plain series, such as a Product of 1 - q**k. They may magnify a power's
error, so it is carried in twice the precision: as a float64 in float32, and as a double word in float64.
"""

import math
from collections.abc import Sequence

from alkajit.ir import Op, Program, Term
from alkajit.ir.analysis.sensitivity import must_keep_rounding
from alkajit.ir.constants import MAX_DEGREE
from alkajit.ir.loops import Loop, LoopBuilder, loops_of
from alkajit.optimize.precision.accumulators import product_loops
from alkajit.optimize.precision.double_words import DoubleWord
from alkajit.optimize.precision.integers import is_parity
from alkajit.optimize.rewriting import rewrite
from alkajit.special.integers import by_squaring
from .body import TINY, LoopBody, narrowed
from .slots import added_term


def carry_powers(program: Program, is_single: bool) -> Program:
    nodes, loops = program.nodes, loops_of(program)
    found = [at for at in program.positions(Op.POW) if nodes[nodes[at].args[1]].constant is None]
    if not loops or not found:
        return program
    kept, products = must_keep_rounding(program) | _subtracted_powers(program), product_loops(program)
    powers = [position for position in found if position not in kept or is_parity(program, nodes[position])]

    def rule(position: int, new: Sequence[Term]) -> Term | None:
        old = Loop.of([new[arg] for arg in nodes[position].args])
        body, loop = LoopBody(old.counter, program.unused_counters()), LoopBuilder(old.counter, old.initial)
        inside = {term.position for term in body.terms(old.per_iteration)}
        values, next_values = dict[int, Term](), list[Term]()
        for power in (new[at] for at in powers if at < position and new[at].position in inside):
            if degree := _degree(body, power):
                plain = power if position in products else body.with_narrow_operands(power)
                value, steps = _running(body, loop, plain, degree, is_single)
                values[power.position] = value if position in products else narrowed(value)
                next_values += steps
        if not values or old.condition is not None:
            return None
        sums = {} if position in products else {slot: added_term(body, old, slot) for slot in old.slots}
        roots = [
            loop.carried(slot) + narrowed(term) if (term := sums.get(slot)) else old.next[slot]
            for slot in old.slots
        ]
        rewritten = body.rewritten(roots, lambda term: values.get(term.position))
        return loop.finish(old.trip_count, rewritten + next_values).loop

    return rewrite(program, loops, rule)


def _subtracted_powers(program: Program) -> set[int]:
    """Both sides of each difference like x**k - x**n, which is 0 at k = n only if they are computed alike."""
    nodes, found = program.nodes, set[int]()
    for position in program.positions(Op.ADD):
        for left, right in nodes[position].args, nodes[position].args[::-1]:
            pair = [
                nodes[at].args[0] if nodes[at].op is Op.FENCE else at for at in (left, *nodes[right].args)
            ]
            if nodes[right].op is Op.NEG and all(nodes[at].op is Op.POW for at in pair):
                found.update(pair)
    return found


def _degree(body: LoopBody, power: Term) -> int:
    """The small integer by which a power's exponent grows in each iteration, or else 0."""
    base, exponent = power.operands
    slope = None if body.varies(base) else body.slope(exponent)
    degree = float(slope.constant) if slope and slope.constant else 0
    return int(degree) if abs(degree) in range(MAX_DEGREE + 1) else 0


def _running(
    body: LoopBody, loop: LoopBuilder, power: Term, degree: int, is_single: bool
) -> tuple[Term, list[Term]]:
    """Add a power's slots to the loop, and return its value and their next values.

    The power is computed directly at first, and wherever it is out of range. NaN in a slot asks for that.
    """
    ratio = by_squaring(DoubleWord.of(power.operands[0]), abs(degree), DoubleWord.times)
    ratio = ratio if degree > 0 else DoubleWord.of(power.lift(1)).over(ratio)
    ratio = ratio._replace(high=power.lift(TINY).below(abs(ratio.high)).choose(ratio.high, math.nan))

    def can_go_on(x: Term) -> Term:
        is_normal = x.lift(TINY).below(abs(x)) & abs(x).below(math.inf)
        return is_normal | (x.equals(0) & abs(ratio.high).below(1))

    high, low = loop.carry(math.nan), power.lift(0) if is_single else loop.carry(0)
    value = high if is_single else high + low
    is_known = can_go_on(value)
    if not body.recedes_from_zero(exponent := power.operands[1]):  # x**0 and x**1 must be exact
        is_known &= exponent.lift(1).below(abs(exponent))
    start = is_known.choose(value, can_go_on(power).choose(power, math.nan))
    if is_single:
        return is_known.choose(value, power), [start * ratio.high]
    rest = is_known.choose(low - (value - high), 0)
    return is_known.choose(value, power), list(DoubleWord(start, rest).times(ratio))
