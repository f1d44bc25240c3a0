"""Prepares the look-ups outside loops: keeps their indices in integers, and puts them side by side."""

from collections.abc import Sequence

from alkajit.ir import Kind, Op, Program, Term
from alkajit.ir.constants import FLOAT64_BITS
from alkajit.ir.indices import ON_INDICES, as_index
from .precision.integers import Integers
from .rewriting import post_order, rewrite

_INDEX_BITS = 63
_BATCH = 32  # look-ups, whose values are all live at once


def keep_indices_in_integers(program: Program, integers: Integers) -> Program:
    """Compute an index in integers where the inputs' dtypes allow it, whatever their symbols assume."""
    nodes, exact = program.nodes, _fit_for_indices(program, integers)
    found = {
        position
        for position, node in enumerate(nodes)
        if node.op is Op.TO_INDEX and node.args[0] in exact and nodes[node.args[0]].args
    }

    def rule(position: int, new: Sequence[Term]) -> Term:
        return as_index(new[nodes[position].args[0]], lambda term: term.node.op in ON_INDICES)

    return rewrite(program, found, rule)


def _fit_for_indices(program: Program, integers: Integers) -> set[int]:
    """Find the integer arithmetic whose result is no valid index anyway if it overflows 64 bits.

    So a product may only grow further. A remainder or a difference could bring it back, as in a hash.
    """
    inputs = {number for number, bits in integers if bits <= _INDEX_BITS}
    found, products, negative = set[int](), set[int](), set[int]()
    for position, node in enumerate(program.nodes):
        op, args, constant = node.op, node.args, node.constant
        if op is Op.INPUT and node.kind is Kind.REAL and node.number in inputs:
            found.add(position)
        elif constant is not None and constant.is_integer and constant.magnitude <= FLOAT64_BITS:
            found.add(position)
            negative |= {position} if constant.negative else set()
        elif op in ON_INDICES and found.issuperset(args):
            is_product = op is Op.MUL or not products.isdisjoint(args)
            if not is_product or op is Op.ADD or (op is Op.MUL and negative.isdisjoint(args)):
                found.add(position)
                products |= {position} if is_product else set()
                negative |= {position} if op is Op.NEG else set()
    return found


def batch_look_ups(program: Program) -> Program:
    """Order the nodes so that look-ups follow one another, after all their indices.

    Code generation then tests their indices together, and their loads are in flight at the same time.
    """
    nodes = program.nodes
    found = [
        at for at, node in enumerate(nodes) if node.op is Op.LOOKUP and nodes[node.args[1]].kind is Kind.INDEX
    ]
    if len(found) < 2:
        return program
    batches = {found[start]: found[start : start + _BATCH] for start in range(0, len(found), _BATCH)}
    roots: list[int] = []
    for position in range(len(nodes)):
        batch = batches.get(position, [])
        roots += [*(arg for at in batch for arg in nodes[at].args), *batch, position]
    moved = {old: new for new, old in enumerate(post_order(roots, lambda at: nodes[at].args))}
    ordered = [nodes[old]._replace(args=tuple([moved[arg] for arg in nodes[old].args])) for old in moved]
    return program.with_nodes(ordered, [moved[output] for output in program.outputs])
