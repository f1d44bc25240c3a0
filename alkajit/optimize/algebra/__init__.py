"""Reassociates arithmetic: the passes that see a program as sums of products."""

from collections.abc import Container
from typing import Any

import numpy as np

from alkajit.ir import Op, Program
from alkajit.ir.analysis.differences import inside_factors
from alkajit.ir.analysis.sensitivity import sensitivity
from .exponentials import merge_exponentials, split_real_powers
from .forms import Forms
from .horner import factor_sums
from .multiples import share_multiples
from .pairs import share_pairs
from .reading import Reader
from .reciprocals import share_reciprocals, true_divisions
from .writing import Writer

# More overflow a GPU's registers and its first cache, and a pair is then cheaper to recompute than to keep.
_MANY_LIVE_VALUES, _MANY_SHARERS = 320, 9


def regroup(
    program: Program, uniform: Container[int], largest_magnitude: int, is_tight: bool, dtype: np.dtype[Any]
) -> Program:
    """What depends on the `uniform` inputs alone is gathered, to be computed once. `Forms` takes the rest."""
    forms, (fixed, absorbed) = Forms(largest_magnitude, is_tight), sensitivity(program)
    fixed |= inside_factors(program) | true_divisions(program)
    reader = Reader(forms, program, fixed, uniform)
    absorbed_powers = {reader.item(position) for position in absorbed if program.nodes[position].op is Op.POW}
    forms = merge_exponentials(*split_real_powers(forms, absorbed_powers), dtype)
    forms = factor_sums(share_multiples(forms))
    share_reciprocals(forms)

    def written(fewest_sharers: int) -> Program:
        share_pairs(shared := forms.copy(), fewest_sharers)
        return Writer(shared).program(program)

    result = written(2)
    if result.most_live_values > _MANY_LIVE_VALUES:
        recomputing = written(_MANY_SHARERS)
        if 2 * recomputing.most_live_values < result.most_live_values:
            return recomputing
    return result
