"""Reassociates arithmetic: the passes that see a program as sums of products."""

from collections.abc import Collection, Container

from ...ir import Op, Program
from ..sensitivity import sensitivity
from .exponentials import merge_exponentials, split_real_powers
from .forms import Forms
from .horner import factor_sums
from .multiples import share_multiples
from .pairs import share_pairs
from .reading import Reader
from .reciprocals import share_reciprocals
from .writing import Writer


def regroup(
    program: Program, uniform: Container[int], unchecked: Collection[int], largest_magnitude: int
) -> Program:
    """What depends on the `uniform` inputs alone is gathered, to be computed once.

    The `unchecked` inputs may be as extreme as h and c, so they meet in a product only as they are written.
    """
    forms, (fixed, absorbed) = Forms(largest_magnitude), sensitivity(program)
    reader = Reader(forms, program, fixed, uniform, unchecked)
    absorbed_powers = {reader.item(position) for position in absorbed if program.nodes[position].op is Op.POW}
    forms = merge_exponentials(*split_real_powers(forms, absorbed_powers))
    forms = factor_sums(share_multiples(forms))
    share_reciprocals(forms)
    share_pairs(forms)
    return Writer(forms).program(program)
