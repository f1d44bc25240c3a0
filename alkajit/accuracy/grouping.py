"""Convert a candidate to SymPy, leaving subexpressions unevaluated where flattening them loses accuracy."""

from collections.abc import Iterator

import sympy as sp

from alkajit.frontend.reading.sympy_dag import is_small
from alkajit.frontend.to_sympy import to_sympy
from alkajit.ir import Op
from .constants import ExactConstants
from .pool import CandidatePool
from .scoring import CANCELLING_BITS, Scorer
from .validation import Validator, Verdict

_UNDONE_BITS = 0.2  # the mean extra loss that the conversion to SymPy may cause
_MAX_RESULT = 100_000  # nodes


def best_expression(
    pool: CandidatePool, formula: int, candidate: int, constants: ExactConstants, validator: Validator
) -> tuple[sp.Expr, Verdict]:
    """Convert a candidate to SymPy with no more brackets than its accuracy needs, and validate the result."""
    # SymPy would make an ITE of a Piecewise in a condition, and simplify it as if nothing were NaN.
    candidate = pool.with_plain_conditions(candidate)
    scorer = Scorer(pool, formula, validator.samples)
    found: list[tuple[sp.Expr, Verdict]] = []
    for kept in _groupings(scorer, candidate):
        (expr,) = to_sympy(pool.program(candidate), validator.symbols, constants, kept)
        if found and not is_small(expr, _MAX_RESULT):
            break
        found.append((expr, verdict := validator(expr)))
        if verdict.is_better and verdict.bits.mean() < scorer.loss(candidate).mean() + _UNDONE_BITS:
            break
    return min(found, key=lambda pair: (not pair[1].is_better, pair[1].bits.mean()))


def _groupings(scorer: Scorer, candidate: int) -> Iterator[set[int]]:
    """Yield ever larger sets of nodes that SymPy must not flatten: cancelling sums, quotients too, all."""
    pool, nodes = scorer.pool, scorer.pool.subgraph([candidate])
    opened: set[int] = set()
    for position in reversed(nodes):
        op, args, *_ = pool[position]
        scales = [constant for arg in args if (constant := pool[arg].constant)]
        is_scaled = op in (Op.MUL, Op.DIV) and bool(scales)
        is_rounded = is_scaled and scales[0].mantissa != 1
        if op is Op.ADD or is_rounded or (position in opened and (op is Op.NEG or is_scaled)):
            opened.update(args)
    cancelling = {node for node in opened if scorer.values.cancelled_bits(node).max() > CANCELLING_BITS}
    quotients = {position for position in nodes if pool[position].op is Op.DIV}
    unsigned = {position for position in nodes if pool[position].op is not Op.NEG}
    for kept in dict.fromkeys(map(frozenset, (cancelling, cancelling | quotients, unsigned))):
        yield {number for number, position in enumerate(nodes) if position in kept}
