"""Reassociation: the passes that see a program as sums of products."""

from collections.abc import Container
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
from .sum_of_products import SumOfProducts
from .writing import Writer

# More live values overflow a GPU's registers and L1 cache. Recomputing a pair then beats keeping it.
_MANY_LIVE_VALUES, _MANY_USES = 320, 9


def regroup(
    program: Program, uniform: Container[int], max_exponent: int, is_range_tight: bool, dtype: np.dtype[Any]
) -> Program:
    """Reassociate the program: factor its sums and products, and eliminate common subexpressions.

    Work on the `uniform` inputs alone is grouped, for hoisting. See `SumOfProducts` for the range arguments.
    """
    no_reassoc, infinity_matters = sensitivity(program)
    no_reassoc |= inside_factors(program) | true_divisions(program)
    reader = Reader(dag := SumOfProducts(max_exponent, is_range_tight), program, no_reassoc, uniform)
    powers_with_poles = {reader.item(at) for at in infinity_matters if program.nodes[at].op is Op.POW}
    dag = merge_exponentials(*split_real_powers(dag, powers_with_poles), dtype)
    dag = factor_sums(derive_multiples(dag))
    cse_reciprocals(dag)

    def emitted(min_uses: int) -> Program:
        cse_terms(copy := dag.copy(), min_uses)
        cse_factors(copy, min_uses)
        return Writer(copy).program(program)

    result = emitted(2)
    if result.max_live_values > _MANY_LIVE_VALUES:
        recomputing = emitted(_MANY_USES)
        if 2 * recomputing.max_live_values < result.max_live_values:
            return recomputing
    return result
