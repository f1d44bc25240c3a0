"""The IR, and what the passes make of it."""

from collections import Counter

import numpy as np
import pytest
import sympy as sp

from alkajit.frontend.from_sympy import Formula
from alkajit.ir import Builder, Op
from alkajit.optimize import Setting, optimize

from .support import x, y, z


def operations(exprs, math="safe"):
    program = optimize(Formula([x, y, z], exprs).lower().program, Setting(math, np.dtype(float)))
    return Counter(node.op.name.lower() for node in program.nodes if node.args)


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
    ],
    ids=str,
)
def test_safe_math_saves_operations(exprs, expected):
    assert operations(exprs) == expected


def test_real_powers_of_one_base_share_a_logarithm():
    counts = operations([x**0.3, x**-1.7, x**sp.pi])
    assert (counts["pow"], counts["log"], counts["exp"]) == (0, 1, 4)


def test_strict_math_only_shares():
    exprs = [sp.sin(x) * y + z, sp.sin(x) / z, y / z, x**3]
    assert operations(exprs, "strict") == {"sin": 1, "mul": 1, "add": 1, "div": 2, "pow": 1}
