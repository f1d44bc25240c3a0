"""A finished program keeps its custom derivatives as nodes, and can be differentiated later."""

import numpy as np
import pytest
import sympy as sp

from alkajit.autodiff.jacobian import jacobian
from alkajit.frontend.formula import Formula
from alkajit.ir import Op
from alkajit.ir.encoding import decode, encode
from alkajit.ir.verify import verify
from tests.support import run_python, x
from tests.support.programs import run, traced

k = sp.Symbol("k", integer=True)
POINTS = np.array([0, 0.25, -0.75, 3])
LEGENDRE = sp.legendre(24, x)
# Each expression, and an equal one for SymPy to differentiate. The steps of most are wrong or NaN at 0.
CASES = {
    "sinc": (sp.sinc(x), sp.series(sp.sin(x) / x, x, 0, 40).removeO()),
    "acot": (sp.acot(x), -sp.atan(x)),
    "negated operand": (sp.acot(-sp.sin(x) * 2), sp.atan(2 * sp.sin(x))),
    "patched": (sp.gamma(x + 1), sp.gamma(x + 1)),
    "complex": (sp.im(sp.log(x + sp.I), evaluate=False), -sp.atan(x)),
    "determinant": (sp.Determinant(sp.Matrix([[x, 2 * x], [x**2, x + 1]])), x * (x + 1) - 2 * x**3),
    "in a loop": (sp.Sum(sp.acot(k * x), (k, 1, 40)), -sum(sp.atan(j * x) for j in range(1, 41))),
    "polynomial": (LEGENDRE, LEGENDRE),
}


def lowered(expr):
    routine = Formula([x], expr).lower(math="safe", is_differentiable=True)
    verify(routine.differentiable)
    return routine


def has_rules(program):
    return any(node.op is Op.CUSTOM_DERIVATIVE for node in program.nodes)


@pytest.mark.parametrize("name", CASES)
def test_a_finished_program_gives_its_custom_derivatives_of_every_order(name, device):
    expr, smooth = CASES[name]
    program = lowered(expr).differentiable
    assert has_rules(program)
    for order in (1, 2, 3):
        assert decode(encode(program)) == program
        program = jacobian(decode(encode(program)), [0])
        expected = [float(smooth.diff(x, order).subs(x, sp.Rational(point))) for point in POINTS]
        np.testing.assert_allclose(run(program, POINTS, device=device)[0], expected, 1e-11, 1e-13)


def test_without_its_custom_derivatives_the_same_program_gives_another_derivative():
    assert run(jacobian(lowered(sp.sinc(x)).program, [0]), POINTS)[0][0] != 0


@pytest.mark.parametrize("name", CASES)
def test_a_routines_own_program_has_no_custom_derivatives(name):
    routine = lowered(CASES[name][0])
    plain, stripped = routine.program, routine.differentiable.without_derivatives()
    assert not has_rules(plain)
    assert sorted(node.op.name for node in plain.nodes) == sorted(node.op.name for node in stripped.nodes)


def test_another_process_differentiates_an_encoded_program():
    program = lowered(sp.sinc(x) + sp.re(sp.hankel1(2, x)) + sp.im(sp.asin(x + sp.I))).differentiable
    code = (
        "from alkajit.autodiff.jacobian import jacobian; from alkajit.ir.encoding import decode, encode; "
        "print(encode(jacobian(decode(bytes.fromhex(input())), [0])).hex())"
    )
    result = run_python("-c", code, stdin=encode(program).hex())
    assert decode(bytes.fromhex(result.stdout)) == jacobian(program, [0]), result.stderr


def test_a_jacobian_lists_each_outputs_derivatives_in_turn():
    program = jacobian(traced(lambda a, b: [a * b, a + 1, a.lift(2)]), [1, 0])
    ones = np.ones(1)
    np.testing.assert_array_equal(np.ravel(run(program, 3 * ones, 5 * ones)), [3, 5, 0, 1, 0, 0])


def test_a_rule_that_is_a_closure_cannot_be_encoded():
    program = traced(lambda a: [abs(a).with_derivative([a], lambda _, operands: operands[0])])
    with pytest.raises(AssertionError, match="not a module-level function"):
        encode(program)
