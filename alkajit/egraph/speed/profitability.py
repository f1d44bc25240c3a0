"""The profitability filter of effort 1: the few patterns that the optimiser's passes leave to the search."""

from collections import defaultdict
from collections.abc import Sequence

from alkajit.ir import Node, Op, Program

_SINES = {Op.SIN, Op.COS}
_FAMILIES = [{*_SINES, Op.TAN}, {Op.EXP, Op.SINH, Op.COSH, Op.TANH}, {Op.LOG, Op.LOG10}, {Op.POW}, {Op.ERF}]
_FAMILY_OF = {op: number for number, family in enumerate(_FAMILIES) for op in family}
# By outer operation: the inner ones that it simplifies with.
_NESTINGS = {
    Op.LOG: {Op.SQRT, Op.POW},
    Op.SQRT: {Op.EXP},
    **dict.fromkeys(_SINES, frozenset({Op.ASIN, Op.ACOS, Op.ATAN})),
}


def is_worth_searching(program: Program, masks: Sequence[int]) -> bool:
    """Whether the program has a pattern worth a search, like sin(x) with tan(x), sin(acos(x)) or x**(1/4)."""
    nodes, related = program.nodes, defaultdict(list)
    squared = set()
    for position, (op, args, *_) in enumerate(nodes):
        if not masks[position] or not args:
            continue
        exponent = nodes[args[1]].constant if op is Op.POW else None
        if nodes[args[0]].op in _NESTINGS.get(op, ()) or (exponent and float(exponent) % 0.5 == 0.25):
            return True
        if op in (Op.MUL, Op.MULADD) and _stripped(nodes, args[0]) == _stripped(nodes, args[1]):
            squared.add(_stripped(nodes, args[0]))
        if op in _FAMILY_OF:
            inner = nodes[stripped := _stripped(nodes, args[0])]
            parts = inner.args if inner.op in (Op.ADD, Op.DIV) else [stripped]  # as in x - y and y - x
            related[_FAMILY_OF[op], frozenset(_stripped(nodes, part) for part in parts)].append(position)

    def may_merge(positions: list[int]) -> bool:
        ops = {nodes[position].op for position in positions}
        if len(positions) == 2 and ops == _SINES and len({nodes[at].args for at in positions}) == 1:
            return squared.issuperset(positions)  # they are already one evaluation
        return len(positions) > 1 and ops != {Op.EXP}

    return any(map(may_merge, related.values()))


def _stripped(nodes: Sequence[Node], position: int) -> int:
    """Strip signs and constant factors from a node, and return the position of what is left."""
    while True:
        op, args, *_ = nodes[position]
        varying = [arg for arg in args if nodes[arg].constant is None]
        if op not in (Op.NEG, Op.MUL) or len(varying) != 1:
            return position
        (position,) = varying
