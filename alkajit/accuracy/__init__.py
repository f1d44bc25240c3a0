"""The search behind `improve`: find an equivalent formula that loses fewer bits on a domain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from alkajit.errors import ArgumentValueError
from alkajit.ir import Program
from alkajit.ir.analysis.error_bounds import Floats
from .constants import ExactConstants
from .grouping import best_expression
from .intervals import Intervals
from .pool import CandidatePool
from .regimes import cross_checked, infer_regimes
from .samples import EDGE_CASE, Domain, Samples, draw, with_extremes
from .scoring import Scorer
from .search import CandidateSearch
from .validation import Validator

_SAMPLES = 384  # for the search, and as many fresh ones for validation
_TEST_POINTS = 16384  # for regressions, and as many again with extreme values
_ATTEMPTS = 3
_MAX_COUNTEREXAMPLES = 32  # points where a finalist regressed, added to the next attempt's samples


class Improvement(NamedTuple):
    """The result of the search, with the error before and after."""

    expr: sp.Expr
    before: Floats  # the bits lost at each reported sample
    after: Floats


@np.errstate(all="ignore")
def improved(
    expr: sp.Expr, program: Program, symbols: Sequence[sp.Expr], domain: Domain, constants: ExactConstants
) -> Improvement:
    """Return an equivalent of `expr` (whose IR is `program`) that is clearly more accurate, else `expr`."""
    pool = CandidatePool(len(program.inputs))
    formula = pool.add_program(program, {old: pool.input(new) for new, old in enumerate(program.inputs)})
    symbols = [symbols[number] for number in program.inputs]
    domain = [domain[number] for number in program.inputs]
    program = pool.program(formula)
    samples = Samples.of(program, domain, _SAMPLES, seed=0)
    if not len(samples.truth):
        raise ArgumentValueError(
            "the formula has no finite real value at any point that was tried in the domain",
            "Give a domain on which it is real and within float64's range.",
        )
    intervals = Intervals(pool, formula, {pool.input(number): bounds for number, bounds in enumerate(domain)})
    candidates, regressing = [formula], list[tuple[int, Validator]]()
    for attempt in range(_ATTEMPTS):
        scorer = Scorer(pool, formula, samples, cautious=attempt > 0)
        found = CandidateSearch(scorer, intervals, constants).explore()
        candidates = list(dict.fromkeys([*candidates, *found]))
        fresh = Samples.of(program, domain, _SAMPLES, seed=1 + attempt)
        test_points, _ = draw(program, domain, _TEST_POINTS, seed=1 + _ATTEMPTS + attempt)
        test_points = np.hstack([test_points, with_extremes(domain, test_points, seed=attempt)])
        validator = Validator(expr, program, symbols, fresh if len(fresh.truth) else samples, test_points)
        if (best := infer_regimes(scorer, candidates, intervals, constants)) == formula:
            break
        best = pool.with_signs_outside(best)
        result, verdict = best_expression(pool, formula, best, constants, validator)
        if verdict.is_better:
            return Improvement(result, *validator.before_and_after(verdict.bits))
        if verdict.gains:
            regressing.append((best, validator))
        elif not verdict.regressions.size:
            break
        failed = verdict.regressions[:, :_MAX_COUNTEREXAMPLES]
        samples = samples.joined(fresh).joined(Samples.at(program, failed, np.full(len(failed.T), EDGE_CASE)))
    for best, validator in regressing:
        checked = cross_checked(pool, best, formula)
        result, verdict = best_expression(pool, formula, checked, constants, validator)
        if verdict.is_better:
            return Improvement(result, *validator.before_and_after(verdict.bits))
    return Improvement(expr, *validator.before_and_after(validator.written_bits))
