"""The kernels that find each class's cheapest tree. Their arrays start as all ones, except for class 0.

Class ids differ from run to run, so ties are broken by a word that packs the tree's height and its hash.
"""

from alkajit.codegen.llvm.script import Ids, Word, Words
from alkajit.egraph import keys
from .sets import hashed, set_changed

_HIGHEST_COST = 2**61  # costs saturate here: a DAG of depth 60 can be this large as a tree
_HASH_BITS = 36


def relax(
    index: Word, enodes: Words, eclasses: Ids, op_costs: Words, is_free: Ids, costs: Words, counters: Words
) -> None:
    """Run one Bellman-Ford relaxation: lower an e-class's cost to that of the e-node at `index`."""
    script, eclass = index.writer, eclasses[index]
    cost, is_known = _enode_cost(enodes[index], op_costs, is_free[eclass], costs)
    with script.if_then(is_known & (cost < costs.atomic_load(eclass))):
        costs.atomic_rmw("umin", eclass, cost)
        set_changed(counters)


def break_ties(
    index: Word,
    height: Word,
    enodes: Words,
    eclasses: Ids,
    op_costs: Words,
    is_free: Ids,
    costs: Words,
    tiebreaks: Words,
    ranks: Words,
    counters: Words,
) -> None:
    """If this e-node's tree has this height, record its rank, and update its class's tie-breaking word."""
    script, key, eclass = index.writer, enodes[index], eclasses[index]
    symbol, *children = _parts(key)
    a, b = map(tiebreaks.atomic_load, children)
    with script.if_then((a.umax(b) >> _HASH_BITS).equals(height - 1)):
        cost, _ = _enode_cost(key, op_costs, is_free[eclass], costs)
        swaps = keys.commutes(key) & (b < a)
        tree_hash = hashed(hashed(hashed(symbol) + swaps.select(b, a)) + swaps.select(a, b))
        own = height << _HASH_BITS | tree_hash >> 64 - _HASH_BITS
        ranks[index * 2], ranks[index * 2 + 1] = cost, own
        with script.if_then(cost.equals(costs[eclass]) & (own < tiebreaks.atomic_load(eclass))):
            tiebreaks.atomic_rmw("umin", eclass, own)
            set_changed(counters)


def _parts(key: Word) -> tuple[Word, Word, Word]:
    """Return a key's symbol and its two children, with 0 for a missing child."""
    op, a, b = keys.fields(key)
    is_binary = op >= keys.PAIR
    return is_binary.select(op, a), is_binary.select(a, 0), b


def _enode_cost(key: Word, op_costs: Words, is_free: Word, costs: Words) -> tuple[Word, Word]:
    """Return an e-node's tree cost, and whether its children have costs yet."""
    symbol, *children = _parts(key)
    a, b = map(costs.atomic_load, children)
    cost = is_free.differs(0).select(0, op_costs[symbol]) + a + b
    return cost.umin(_HIGHEST_COST), ~(a.umax(b) >= 2**63)
