"""Taint analysis at run time: finds the points whose outputs depend on marked (tainted) input elements."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from alkajit.ir.loops import Loop, LoopBuilder
from alkajit.ir.ops import Kind, Op
from alkajit.ir.program import Builder
from alkajit.ir.terms import Term
from .reach import reached


def tainted(builder: Builder, outputs: Sequence[int], marks_of: Callable[[int], Term | None]) -> Term:
    """Build a condition that holds at the points where any output depends on a marked input element.

    `marks_of` maps an input's number to its shadow input, which is 1 at marked elements, or to None. A branch
    that is not taken does not count. Every node is rebuilt, since each loop also carries a taint flag.
    """
    clean = Term(builder, builder.constant(0, Kind.BOOL))
    zero = clean.lift(0)

    def either(conditions: Iterable[Term]) -> Term:
        return functools.reduce(operator.or_, conditions, clean)

    moved: dict[int, int] = {}
    taints: dict[int, Term] = {}
    shadows: dict[int, Term] = {}  # by table
    for position in sorted(reached(outputs, lambda at: builder[at].args)):
        node = builder[position]
        args, own = [moved[arg] for arg in node.args], [taints[arg] for arg in node.args]
        if node.op is Op.LOOP:
            loop, loop_taints = Loop.of([Term(builder, arg) for arg in args]), Loop.of(own)
            extended = LoopBuilder(loop.counter, loop.initial)
            slot = extended.add_slot(either(loop_taints.on_entry).choose(1, 0))
            flag = either(loop_taints.per_iteration).choose(1, extended.carried(slot))
            results = extended.finish(loop.trip_count, [*loop.next, flag], loop.condition)
            moved[position], taints[position] = results.loop.position, zero < results[slot]
            continue
        if node.op is Op.SELECT:
            # A select, so that a loop in a branch runs only where that is taken.
            chosen = Term(builder, args[0]).choose(*(side.choose(1, 0) for side in own[1:]))
            taint = own[0] | (zero < chosen)
        elif node.op is Op.LOOKUP and (shadow := shadows.get(node.args[0])):
            indices = (Term(builder, at) for at in args[1:])
            taint = either(own) | (zero < shadow.structure(Op.LOOKUP, *indices))
        elif node.op is Op.INPUT and (shadow := marks_of(node.number)):
            shadows[position] = shadow
            taint = clean if node.kind is Kind.TABLE else zero < shadow
        else:
            taint = either(own)
        moved[position], taints[position] = builder.copy(node, args), taint
    return either(map(taints.__getitem__, outputs))
