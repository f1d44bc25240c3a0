"""Series for sums of several variables.

Each function of a small operand becomes its first terms and a tail. The first terms then cancel exactly.
"""

import functools
import operator
from collections.abc import Iterator

from alkajit.ir import Op, Term
from .expansions import Expansions
from .fractions import is_arithmetic, over_one_denominator
from .pool import Pool
from .values import Values

_ORDERS = (2, 3, 4, 5)  # at which the tails start
_SMALL = 0.25
_MOST_CALLS = 4


def with_tails(pool: Pool, expansions: Expansions, root: int, values: Values, point: int) -> Iterator[int]:
    """Forms equal to `root`, which expand the functions whose operands are small at that point."""
    fraction = pool.term(over_one_denominator(pool, root) or root)
    above, *below = fraction.operands if fraction.node.op is Op.DIV else [fraction]
    calls = {
        call: small[-1]
        for call in pool.parts([above.position])
        if pool[call].args and not is_arithmetic(pool, call)
        if (small := [gate for gate in expansions.gates(call) if abs(values[gate][point]) < _SMALL])
    }
    for order in _ORDERS if len(calls) <= _MOST_CALLS else ():
        replacements: dict[int, int] = {}
        tails: set[int] = set()
        conditions: dict[int, Term] = {}
        for call, variable in calls.items():
            if split := expansions.split(call, variable, order):
                head, (needed, tail) = split
                replacements[call] = (pool.term(pool.replaced(head.position, replacements)) + tail).position
                tails.add(tail.position)
                conditions |= {condition.position: condition for condition in needed}
        expanded = pool.replaced(above.position, replacements)
        if tails and (cancelled := over_one_denominator(pool, expanded, tails)) is not None:
            form = functools.reduce(operator.truediv, below, pool.term(cancelled))
            yield pool.where(list(conditions.values()), form, pool.term(root)).position
