"""Writes a form as a SymPy expression, with as few brackets as keep it accurate."""

from collections.abc import Iterator, Sequence

import sympy as sp

from alkajit.frontend.reading.sympy_dag import is_small
from alkajit.frontend.to_sympy import to_sympy
from alkajit.ir import Op
from .judge import Judge, Verdict
from .names import Names
from .trial import Trial
from .values import CANCELLING_BITS

_UNDONE_BITS = 0.2  # that a spelling may lose beyond its form, on average
_LARGEST_RESULT = 100_000  # nodes


def best_spelling(
    trial: Trial, form: int, symbols: Sequence[sp.Expr], names: Names, judge: Judge
) -> tuple[sp.Expr, Verdict]:
    """SymPy's own, unless its merging of sums and products undoes the form."""
    # SymPy would make an ITE of a Piecewise in a condition, and simplify it as if nothing were NaN.
    form = trial.pool.with_plain_conditions(form)
    found: list[tuple[sp.Expr, Verdict]] = []
    for kept in _groupings(trial, form):
        (expr,) = to_sympy(trial.pool.program(form), symbols, names, kept)
        if found and not is_small(expr, _LARGEST_RESULT):
            break
        found.append((expr, verdict := judge(expr)))
        if verdict.is_better and verdict.bits.mean() < trial.loss(form).mean() + _UNDONE_BITS:
            break
    return min(found, key=lambda pair: (not pair[1].is_better, pair[1].bits.mean()))


def _groupings(trial: Trial, form: int) -> Iterator[set[int]]:
    """The nodes to keep in brackets: cancelling sums that SymPy would open, then quotients, then all."""
    pool, parts = trial.pool, trial.pool.parts([form])
    opened: set[int] = set()
    for position in reversed(parts):
        op, args, *_ = pool[position]
        scales = [constant for arg in args if (constant := pool[arg].constant)]
        is_scaled = op in (Op.MUL, Op.DIV) and bool(scales)
        is_rounded = is_scaled and scales[0].mantissa != 1
        if op is Op.ADD or is_rounded or (position in opened and (op is Op.NEG or is_scaled)):
            opened.update(args)
    cancelling = {
        position for position in opened if trial.values.cancelled_bits(position).max() > CANCELLING_BITS
    }
    quotients = {position for position in parts if pool[position].op is Op.DIV}
    unsigned = {position for position in parts if pool[position].op is not Op.NEG}
    for kept in dict.fromkeys(map(frozenset, (cancelling, cancelling | quotients, unsigned))):
        yield {number for number, position in enumerate(parts) if position in kept}
