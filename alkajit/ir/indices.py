"""Converts between reals and indices, the values of kind INDEX that look-ups take outside loops.

An index is an integer, or invalid. It is invalid if it comes from a real that is no exact integer, or from a
remainder by 0. A remainder of over 65 bits or by over 64 is invalid too, and so may be a difference of
products over 2**100. That spreads as NaN does, and a look-up then gives NaN.
"""

from collections.abc import Callable

from .analysis.reach import reached
from .ops import Kind, Op
from .terms import Term

ON_INDICES = {
    Op.NEG: Op.INDEX_NEG,
    Op.ADD: Op.INDEX_ADD,
    Op.MUL: Op.INDEX_MUL,
    Op.MOD: Op.INDEX_MOD,
    Op.MIN: Op.INDEX_MIN,
    Op.MAX: Op.INDEX_MAX,
}


def as_index(real: Term, is_redone: Callable[[Term], bool]) -> Term:
    """Convert a real to an index. The arithmetic that `is_redone` picks is done on indices instead."""
    builder, new = real.builder, dict[int, Term]()
    found = reached([real.position], lambda at: builder[at].args if is_redone(Term(builder, at)) else ())
    for term in (Term(builder, position) for position in sorted(found)):
        if is_redone(term):
            first, *others = map(new.__getitem__, term.node.args)
            new[term.position] = first.structure(ON_INDICES[term.node.op], *others)
        else:
            new[term.position] = term.structure(Op.TO_INDEX)
    return new[real.position]


def index_as_real(index: Term) -> Term:
    """Convert a look-up's operand, of kind INDEX or INT, to a real."""
    if index.node.kind is Kind.INT:
        return index.apply(Op.TO_REAL)
    return index.operands[0] if index.node.op is Op.TO_INDEX else index.structure(Op.FROM_INDEX)
