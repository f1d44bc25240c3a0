"""The search behind `improve`: from a formula and a domain to an equal formula that loses fewer bits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from ..errors import ArgumentValueError
from ..frontend.structure import is_small
from ..frontend.to_sympy import to_sympy
from ..ir import Op, Program
from ..ir.floats import Floats
from .judge import Judge, Verdict
from .names import Names
from .pool import Pool
from .regimes import joined
from .samples import AWKWARD, Box
from .search import Explorer
from .signs import Signs
from .trial import Samples, Trial, points_for

_SAMPLES = 384  # that choose, and as many others that judge
_PROBES = 16384
_ATTEMPTS = 3
_MOST_LESSONS = 32  # of the points at which a finalist failed, that the next attempt learns from
_UNDONE_BITS = 0.2
_LARGEST_RESULT = 100_000  # nodes


class Improvement(NamedTuple):
    expr: sp.Expr
    before: Floats  # the bits lost at each of some points
    after: Floats


def improved(
    expr: sp.Expr, program: Program, symbols: Sequence[sp.Expr], box: Box, names: Names
) -> Improvement:
    """`program` is `expr` in IR, and `names` knows its constants. Without a real gain, `expr` comes back."""
    pool = Pool(len(program.inputs))
    formula = pool.take(program, {old: pool.input(new) for new, old in enumerate(program.inputs)})
    symbols, box = [symbols[number] for number in program.inputs], [box[number] for number in program.inputs]
    with np.errstate(all="ignore"):
        return _improved(expr, pool, formula, symbols, box, names)


def _improved(
    expr: sp.Expr, pool: Pool, formula: int, symbols: Sequence[sp.Expr], box: Box, names: Names
) -> Improvement:
    program = pool.program(formula)
    samples = Samples.of(program, box, _SAMPLES, seed=0)
    if not len(samples.truth):
        raise ArgumentValueError(
            "the formula has no finite real value at any point that was tried in the domain",
            "Give a domain on which it is real and within float64's range.",
        )
    signs = Signs(pool, formula, {pool.input(number): side for number, side in enumerate(box)})
    forms = [formula]
    for attempt in range(_ATTEMPTS):
        trial = Trial(pool, formula, samples, is_cautious=attempt > 0)
        forms = list(dict.fromkeys([*forms, *Explorer(trial, signs, names).explore()]))
        fresh = Samples.of(program, box, _SAMPLES, seed=1 + attempt)
        probes, _ = points_for(program, box, _PROBES, seed=1 + _ATTEMPTS + attempt)
        judge = Judge(expr, program, symbols, fresh if len(fresh.truth) else samples, probes)
        if (form := joined(trial, forms, signs, names)) == formula:
            break
        form = pool.with_signs_outside(form)
        result, verdict = _best_spelling(Trial(pool, formula, judge.samples), form, symbols, names, judge)
        if verdict.is_better:
            return Improvement(result, judge.reported(judge.written_bits), judge.reported(verdict.bits))
        if not verdict.gains and not verdict.harmed.size:
            break
        lessons = verdict.harmed[:, :_MOST_LESSONS]
        samples = samples.joined(fresh).joined(Samples.at(program, lessons, np.full(len(lessons.T), AWKWARD)))
    return Improvement(expr, *[judge.reported(judge.written_bits)] * 2)


def _best_spelling(
    trial: Trial, form: int, symbols: Sequence[sp.Expr], names: Names, judge: Judge
) -> tuple[sp.Expr, Verdict]:
    """SymPy's own, unless its merging of sums and products undoes the form."""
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
    cancelling = {position for position in opened if trial.values.cancelled_bits(position).max() > 2}
    quotients = {position for position in parts if pool[position].op is Op.DIV}
    unsigned = {position for position in parts if pool[position].op is not Op.NEG}
    for kept in dict.fromkeys(map(frozenset, (cancelling, cancelling | quotients, unsigned))):
        yield {number for number, position in enumerate(parts) if position in kept}
