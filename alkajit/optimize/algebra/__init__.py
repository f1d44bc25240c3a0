"""Reassociation: the passes that see a program as sums of products."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from alkajit.ir import Op, Program
from alkajit.ir.analysis.differences import inside_factors
from alkajit.ir.analysis.sensitivity import sensitivity
from .exponentials import merge_exponentials, split_real_powers
from .horner import factor_sums
from .multiples import derive_multiples
from .pairs import cse_factors, cse_terms
from .reading import Reader
from .reciprocals import cse_reciprocals, true_divisions
from .shortcut import has_nothing_to_regroup
from .sum_of_products import STEEP_OPS, SumOfProducts
from .writing import Writer

# More live values overflow a GPU's registers and L1 cache. Recomputing a pair then beats keeping it.
_MANY_LIVE_VALUES, _MANY_USES = 320, 9
_HOPELESS = 2 / 3  # of the live values. A schedule that keeps so many will not halve them.


def regroup(
    program: Program,
    uniform: Collection[int],
    max_exponent: int,
    is_range_tight: bool,
    dtype: np.dtype[Any],
    has_derivatives: bool,
) -> Program:
    """Reassociate the program: factor its sums and products, and eliminate common subexpressions.

    Work on the `uniform` inputs alone is grouped, for hoisting. See `SumOfProducts` for the range arguments.
    """
    if not uniform and has_nothing_to_regroup(program):
        return program
    # The chain rule divides by a tiny density twice, in an order that stays in range.
    has_steep_factors = (
        has_derivatives and Op.DIV in program.by_op and not STEEP_OPS.isdisjoint(program.by_op)
    )
    dag = SumOfProducts(max_exponent, is_range_tight, has_steep_factors)
    with_poles = _read(program, uniform, dag)
    fractional = set[int]()
    if len(program.positions(Op.POW)) > 1:
        dag, fractional = split_real_powers(dag, with_poles)
    if fractional or len(program.positions(Op.EXP)) > 1:
        dag = merge_exponentials(dag, fractional, dtype, has_derivatives or not is_range_tight)
    if fractional or len(program.positions(Op.EXP, Op.SIN, Op.COS)) > 1:
        dag = derive_multiples(dag)
    cse_reciprocals(dag := factor_sums(dag))
    is_short = len(program.nodes) <= _MANY_LIVE_VALUES
    result, pairs = _written(dag if is_short else dag.copy(), program, 2)
    assert result
    if is_short:
        return result
    # Recomputing must halve the live values, which it cannot if few of them are pairs.
    if 2 * pairs > _MANY_LIVE_VALUES and _MANY_LIVE_VALUES < result.max_live_values < 2 * pairs:
        recomputing, _ = _written(dag, program, _MANY_USES, _HOPELESS * result.max_live_values)
        if recomputing and 2 * recomputing.max_live_values < result.max_live_values:
            return recomputing
    return result


def _read(program: Program, uniform: Collection[int], dag: SumOfProducts) -> set[int]:
    """Read the program into an empty DAG. Return the items of its powers whose poles are absorbed."""
    sensitive = sensitivity(program)
    no_reassoc = sensitive.no_reassociate | inside_factors(program) | true_divisions(program)
    reader = Reader(dag, program, no_reassoc, uniform)
    return {reader.item(at) for at in program.positions(Op.POW) if at in sensitive.absorbed}


def _written(
    dag: SumOfProducts, like: Program, min_uses: int, peak_limit: float = math.inf
) -> tuple[Program | None, int]:
    """The program, as from `Writer`, and the number of common pairs that it keeps."""
    pairs = cse_terms(dag, min_uses) + cse_factors(dag, min_uses)
    return Writer(dag).program(like, peak_limit), pairs
