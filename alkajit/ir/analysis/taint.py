"""At which points a program's outputs are made from marked entries of its inputs."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from alkajit.ir.ops import Kind, Op
from alkajit.ir.program import Builder
from alkajit.ir.terms import Term
from .reach import reached


def tainted(builder: Builder, outputs: Sequence[int], marks_of: Callable[[int], Term | None]) -> Term:
    """A condition. `marks_of` gives an input's twin by number, if it has one, which is 1 where it is marked.

    A branch that is not taken does not count. Every node is built again, since loops carry one more value.
    """
    clean = Term(builder, builder.constant(0, Kind.BOOL))
    zero = clean.lift(0)

    def part(op: Op, args: Sequence[int], slot: int | None = None) -> Term:
        return Term(builder, builder.structure(op, args, slot))

    def either(conditions: Iterable[Term]) -> Term:
        return functools.reduce(operator.or_, conditions, clean)

    moved: dict[int, int] = {}
    taints: dict[int, Term] = {}
    twins: dict[int, Term] = {}  # by table
    for position in sorted(reached(outputs, lambda at: builder[at].args)):
        node = builder[position]
        args, own = [moved[arg] for arg in node.args], [taints[arg] for arg in node.args]
        if node.op is Op.LOOP:
            slot = len(args) // 2 - 1
            first = either(own[: slot + 2]).choose(1, 0)
            following = either(own[slot + 2 :]).choose(1, part(Op.CARRIED, args[:1], slot))
            args = [*args[: slot + 2], first.position, *args[slot + 2 :], following.position]
            taint = zero < part(Op.RESULT, [builder.copy(node, args)], slot)
        elif node.op is Op.SELECT:
            # A choice, so that a loop in a branch runs only where that is taken.
            chosen = Term(builder, args[0]).choose(*(one.choose(1, 0) for one in own[1:]))
            taint = own[0] | (zero < chosen)
        elif node.op is Op.LOOKUP and (twin := twins.get(node.args[0])):
            taint = either(own) | (zero < part(Op.LOOKUP, [twin.position, *args[1:]]))
        elif node.op is Op.INPUT and (twin := marks_of(node.number)):
            twins[position] = twin
            taint = clean if node.kind is Kind.TABLE else zero < twin
        else:
            taint = either(own)
        moved[position], taints[position] = builder.copy(node, args), taint
    return either(map(taints.__getitem__, outputs))
