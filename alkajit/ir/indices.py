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
_ON_REALS = {on_indices: op for op, on_indices in ON_INDICES.items()}


def as_index(real: Term, is_redone: Callable[[Term], bool]) -> Term:
    """Convert a real to an index. The arithmetic that `is_redone` picks is done on indices instead."""
    return _translated(real, is_redone, _on_indices, lambda leaf: leaf.structure(Op.TO_INDEX))


def index_as_real(index: Term) -> Term:
    """Convert a look-up's operand, of kind INDEX or INT, to a real."""
    if index.node.kind is Kind.INT:
        return index.apply(Op.TO_REAL)
    return _translated(
        index, lambda term: term.node.op in _ON_REALS, _on_reals, lambda leaf: leaf.operands[0]
    )


def _on_indices(op: Op, first: Term, *others: Term) -> Term:
    return first.structure(ON_INDICES[op], *others)


def _on_reals(op: Op, first: Term, *others: Term) -> Term:
    return first.apply(_ON_REALS[op], *others)


def _translated(
    root: Term, is_inner: Callable[[Term], bool], inner: Callable[..., Term], leaf: Callable[[Term], Term]
) -> Term:
    """Rebuild an expression from its leaves up. `inner` takes a node's operation and its new operands."""
    builder, new = root.builder, dict[int, Term]()
    found = reached([root.position], lambda at: builder[at].args if is_inner(Term(builder, at)) else ())
    for term in (Term(builder, position) for position in sorted(found)):
        op, args, *_ = term.node
        new[term.position] = inner(op, *map(new.__getitem__, args)) if is_inner(term) else leaf(term)
    return new[root.position]
