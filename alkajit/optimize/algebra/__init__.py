"""Reassociation: the passes that see a program as sums of products."""

from __future__ import annotations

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
from .sum_of_products import SumOfProducts
from .writing import Writer

# More live values overflow a GPU's registers and L1 cache. Recomputing a pair then beats keeping it.
_MANY_LIVE_VALUES, _MANY_USES = 320, 9


def regroup(
    program: Program, uniform: Collection[int], max_exponent: int, is_range_tight: bool, dtype: np.dtype[Any]
) -> Program:
    """Reassociate the program: factor its sums and products, and eliminate common subexpressions.

    Work on the `uniform` inputs alone is grouped, for hoisting. See `SumOfProducts` for the range arguments.
    """
    if not uniform and has_nothing_to_regroup(program):
        return program
    sensitive = sensitivity(program)
    no_reassoc = sensitive.no_reassociate | inside_factors(program) | true_divisions(program)
    reader = Reader(dag := SumOfProducts(max_exponent, is_range_tight), program, no_reassoc, uniform)
    powers, exponentials = program.positions(Op.POW), program.positions(Op.EXP)
    with_poles, fractional = {reader.item(at) for at in powers if at in sensitive.absorbed}, set[int]()
    if len(powers) > 1:
        dag, fractional = split_real_powers(dag, with_poles)
    if fractional or len(exponentials) > 1:
        dag = merge_exponentials(dag, fractional, dtype)
    if fractional or len(program.positions(Op.EXP, Op.SIN, Op.COS)) > 1:
        dag = derive_multiples(dag)
    cse_reciprocals(dag := factor_sums(dag))

    def emitted(dag: SumOfProducts, min_uses: int) -> tuple[Program, int]:
        """The program, and the number of common pairs that it keeps."""
        pairs = cse_terms(dag, min_uses) + cse_factors(dag, min_uses)
        return Writer(dag).program(program), pairs

    if len(program.nodes) <= _MANY_LIVE_VALUES:
        return emitted(dag, 2)[0]
    result, pairs = emitted(dag.copy(), 2)
    # Recomputing must halve the live values, which it cannot if few of them are pairs.
    if 2 * pairs > _MANY_LIVE_VALUES and _MANY_LIVE_VALUES < result.max_live_values < 2 * pairs:
        recomputing, _ = emitted(dag, _MANY_USES)
        if 2 * recomputing.max_live_values < result.max_live_values:
            return recomputing
    return result
