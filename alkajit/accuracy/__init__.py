"""The search behind `improve`: from a formula and a domain to an equal formula that loses fewer bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from alkajit.errors import ArgumentValueError
from alkajit.ir import Program
from alkajit.ir.analysis.error_bounds import Floats
from .judge import Judge
from .names import Names
from .pool import Pool
from .regimes import cross_checked, joined
from .samples import AWKWARD, Box, with_extremes
from .search import Explorer
from .signs import Signs
from .spelling import best_spelling
from .trial import Samples, Trial, points_for

_SAMPLES = 384  # that choose, and as many others that judge
_PROBES = 16384  # and as many with extreme values
_ATTEMPTS = 3
_MOST_LESSONS = 32  # of the points at which a finalist failed, that the next attempt learns from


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
    forms, harmful = [formula], list[tuple[int, Judge]]()
    for attempt in range(_ATTEMPTS):
        trial = Trial(pool, formula, samples, is_cautious=attempt > 0)
        forms = list(dict.fromkeys([*forms, *Explorer(trial, signs, names).explore()]))
        fresh = Samples.of(program, box, _SAMPLES, seed=1 + attempt)
        probes, _ = points_for(program, box, _PROBES, seed=1 + _ATTEMPTS + attempt)
        probes = np.hstack([probes, with_extremes(box, probes, seed=attempt)])
        judge = Judge(expr, program, symbols, fresh if len(fresh.truth) else samples, probes)
        if (form := joined(trial, forms, signs, names)) == formula:
            break
        form = pool.with_signs_outside(form)
        result, verdict = best_spelling(Trial(pool, formula, judge.samples), form, symbols, names, judge)
        if verdict.is_better:
            return _improvement(result, judge, verdict.bits)
        if verdict.gains:
            harmful.append((form, judge))
        elif not verdict.harmed.size:
            break
        lessons = verdict.harmed[:, :_MOST_LESSONS]
        samples = samples.joined(fresh).joined(Samples.at(program, lessons, np.full(len(lessons.T), AWKWARD)))
    for form, judge in harmful:
        checked = cross_checked(pool, form, formula)
        result, verdict = best_spelling(Trial(pool, formula, judge.samples), checked, symbols, names, judge)
        if verdict.is_better:
            return _improvement(result, judge, verdict.bits)
    return _improvement(expr, judge, judge.written_bits)


def _improvement(expr: sp.Expr, judge: Judge, bits: Floats) -> Improvement:
    return Improvement(expr, judge.reported(judge.written_bits), judge.reported(bits))
