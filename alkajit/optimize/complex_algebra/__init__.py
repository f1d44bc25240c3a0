"""Reassociation of complex sums and products, before they are split into parts and differentiated."""

from collections.abc import Collection, Sequence

from alkajit.frontend.lowering.complex_steps import Lowered
from alkajit.ir import Builder, Op
from alkajit.optimize.algebra.horner import factor_sums
from alkajit.optimize.algebra.pairs import cse_factors, cse_terms
from alkajit.optimize.algebra.reading import Reader
from alkajit.optimize.algebra.sum_of_products import SumOfProducts
from .reading import ComplexProgram
from .writing import PartsWriter


def regroup_complex(
    uniform: Collection[int], max_exponent: int, is_range_tight: bool, lowered: Lowered, builder: Builder
) -> Sequence[int]:
    """Factor the complex sums, share their common pairs, and group the work on the `uniform` inputs.

    The passes for reals do that, on a program in which each node stands for a complex value.
    """
    read = ComplexProgram(lowered, uniform, is_range_tight)
    reciprocals = set(read.program.positions(Op.DIV))  # each stays one factor
    Reader(dag := SumOfProducts(max_exponent, is_range_tight), read.program, reciprocals, read.uniform)
    dag = factor_sums(dag)
    cse_terms(dag, 2)
    cse_factors(dag, 2)
    return PartsWriter(lowered, read, dag, builder).outputs()
