"""The IR, and what the passes make of it."""

from collections import Counter

import numpy as np
import pytest
import sympy as sp

from alkajit.frontend.formula import Formula
from alkajit.ir import Builder, Op
from alkajit.optimize import OptimizeOptions, optimize
from alkajit.optimize.hoisting import hoist_to_host
from benchmarks.models import resultant
from tests.support import x, y, z


def counted(program):
    return Counter(node.op.name.lower() for node in program.nodes if node.args)


def operations(exprs, math="safe", args=(x, y, z)):
    return counted(optimize(Formula(args, exprs).lower().program, OptimizeOptions(math, np.dtype(float))))


def test_equal_nodes_are_shared_constants_fold_and_dead_nodes_go():
    builder = Builder()
    a, b = builder.input(0), builder.input(1)
    builder.apply(Op.SIN, a)
    six = builder.apply(Op.MUL, builder.constant(2), builder.constant(3))
    assert builder.apply(Op.ADD, a, b) == builder.apply(Op.ADD, b, a)
    program = builder.finish([builder.apply(Op.DIV, six, builder.apply(Op.EXP, b))], 2)
    assert str(program) == "%0 = input 1\n%1 = exp %0\n%2 = const 6.0\n%3 = div %2 %1\nreturn %3"


def test_operands_are_type_checked():
    builder = Builder()
    condition = builder.apply(Op.EQ, builder.input(0), builder.input(1))
    with pytest.raises(AssertionError, match="SIN takes"):
        builder.apply(Op.SIN, condition)


@pytest.mark.parametrize(
    ("exprs", "expected"),
    [
        ([x / (y * z)], {"div": 1, "mul": 1}),
        ([x / z, y / z**2], {"div": 1, "mul": 3}),
        ([x / (y * z), 2 / (y * z)], {"div": 1, "mul": 3}),
        ([x**4, x**5, x**2], {"mul": 3}),
        ([x ** sp.Rational(5, 2)], {"mul": 2, "sqrt": 1}),
        ([x**0.3, y**0.3], {"pow": 2}),
        ([sp.sqrt(x**2 + y**2)], {"mul": 1, "muladd": 1, "sqrt": 1}),
        ([z - x * y], {"muladd": 1, "neg": 1}),
        ([2 * x * y + z, 3 * x * y + z], {"mul": 1, "muladd": 2}),
        ([x * y + x * z], {"add": 1, "mul": 1}),
        ([3 * x**3 + 5 * x**2 + 7 * x + 2], {"muladd": 3}),
        ([3 / x**2 + 5 / x + 7], {"div": 1, "muladd": 2}),
        ([x * y * z, x * z * sp.sin(y)], {"mul": 3, "sin": 1}),
        ([x / sp.sqrt(z), y / z ** sp.Rational(3, 2)], {"rsqrt": 1, "mul": 4}),
        ([sp.exp(x), sp.exp(-x), sp.exp(2 * x)], {"exp": 1, "div": 1, "mul": 1}),
        ([sp.exp(x * y) * sp.exp(x * z)], {"exp": 1, "add": 1, "mul": 1}),
        ([sp.exp(x) - 1, sp.log(1 + y)], {"expm1": 1, "add": 1, "log1p": 1}),
        ([sp.log(sp.exp(x)), sp.sqrt(y**2)], {"abs": 1}),
        ([sp.floor(x * y + x * z)], {"floor": 1, "mul": 2, "add": 1}),
    ],
    ids=str,
)
def test_safe_math_saves_operations(exprs, expected):
    assert operations(exprs) == expected


def test_real_powers_of_one_base_share_a_logarithm():
    counts = operations([x**0.3, x**-1.6, x**sp.pi])
    assert (counts["pow"], counts["log"], counts["exp"]) == (0, 1, 4)


def test_a_fourier_series_takes_one_sine_and_one_cosine():
    counts = operations([sum(sp.sin(k * x) / k + y * sp.cos(k * x) for k in range(1, 17))])
    assert (counts["sin"], counts["cos"]) == (1, 1)


def test_exact_multiples_of_an_angle_keep_their_own_calls():
    assert operations([sum(sp.sin(k * x) for k in (1, 2, 4, 8))])["sin"] == 4


def test_a_high_power_is_not_taken_from_a_shared_reciprocal_or_root():
    """Its error grows with the degree."""
    assert operations([1 / x, x**-6])["div"] == 2
    assert operations([1 / sp.sqrt(x), x ** sp.Rational(-5, 2)])["div"] == 1


def test_scalars_gather_into_one_coefficient():
    routine = Formula([x, y, z], [x * y * sp.sin(z) + x / z + y**2]).lower()
    scalars = tuple(number for number, source in enumerate(routine.sources) if source.argument)
    program = optimize(routine.program, OptimizeOptions("safe", np.dtype(float), scalars))
    assert counted(hoist_to_host(program, scalars, np.dtype(float)).rest) == {"muladd": 1}


@pytest.mark.slow
def test_the_resultant_takes_under_4000_operations():
    workload = resultant()
    counts = operations(workload.exprs, args=workload.args)
    assert counts["add"] + counts["mul"] + 2 * (counts["muladd"] + counts["fma"]) < 4000


def test_strict_math_only_merges_common_subexpressions():
    exprs = [sp.sin(x) * y + z, sp.sin(x) / z, y / z, x**3]
    assert operations(exprs, "strict") == {"sin": 1, "mul": 1, "add": 1, "div": 2, "pow": 1}
