"""The kernels that find each class's cheapest tree. Their arrays start as all ones, but for class 0.

Class ids differ from run to run, so ties are broken by marks: a tree's height above its signature.
"""

from alkajit.codegen.llvm.script import Ids, Word, Words
from alkajit.egraph import keys
from .sets import mixed, note_change

_HIGHEST_COST = 2**61  # a graph of depth 60 is already so large as a tree
_SIGNATURE_BITS = 36


def relax(
    index: Word, row_keys: Words, owners: Ids, prices: Words, is_free: Ids, costs: Words, counters: Words
) -> None:
    """`prices` are by symbol. The rows of a class that `is_free` cost only what their children do."""
    script, owner = index.script, owners[index]
    cost, is_known = _row_cost(row_keys[index], prices, is_free[owner], costs)
    with script.when(is_known & (cost < costs.peek(owner))):
        costs.update("umin", owner, cost)
        note_change(counters)


def mark(
    index: Word,
    height: Word,
    row_keys: Words,
    owners: Ids,
    prices: Words,
    is_free: Ids,
    costs: Words,
    marks: Words,
    ranks: Words,
    counters: Words,
) -> None:
    """Mark the classes whose cheapest tree is so high. `ranks` get the cost and the mark of each row."""
    script, key, owner = index.script, row_keys[index], owners[index]
    symbol, *children = _parts(key)
    a, b = map(marks.peek, children)
    with script.when((a.greatest(b) >> _SIGNATURE_BITS).equals(height - 1)):
        cost, _ = _row_cost(key, prices, is_free[owner], costs)
        swaps = keys.commutes(key) & (b < a)
        signature = mixed(mixed(mixed(symbol) + swaps.choose(b, a)) + swaps.choose(a, b))
        own = height << _SIGNATURE_BITS | signature >> 64 - _SIGNATURE_BITS
        ranks[index * 2], ranks[index * 2 + 1] = cost, own
        with script.when(cost.equals(costs[owner]) & (own < marks.peek(owner))):
            marks.update("umin", owner, own)
            note_change(counters)


def _parts(key: Word) -> tuple[Word, Word, Word]:
    """The symbol, and the children or 0."""
    op, a, b = keys.fields(key)
    is_binary = op >= keys.PAIR
    return is_binary.choose(op, a), is_binary.choose(a, 0), b


def _row_cost(key: Word, prices: Words, is_free: Word, costs: Words) -> tuple[Word, Word]:
    """And whether the children have costs yet."""
    symbol, *children = _parts(key)
    a, b = map(costs.peek, children)
    return (is_free.differs(0).choose(0, prices[symbol]) + a + b).least(_HIGHEST_COST), ~(
        a.greatest(b) >= 2**63
    )
