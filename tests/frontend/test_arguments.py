"""What `args`, `modules` and `cse` may hold, and how a call's values reach the arguments."""

import copy
import inspect
import pickle
import types
from collections import deque

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from sympy.codegen.numpy_nodes import logaddexp
from sympy.matrices.expressions import CompanionMatrix
from sympy.physics.mechanics import dynamicsymbols, models
from sympy.simplify.cse_main import cse_release_variables
from sympy.utilities.lambdify import implemented_function
from sympy.vector import CoordSys3D

import alkajit
from alkajit import lambdify
from tests.support import x, y, z
from tests.support.expressions import doubling

t = dynamicsymbols._t
q, F = dynamicsymbols("q"), sp.Function("F")
k, n = sp.symbols("k n", integer=True)
A, M = sp.IndexedBase("A"), sp.MatrixSymbol("M", 2, 2)
SPACE = CoordSys3D("space")
CSE = {
    "true": True,
    "sympy": sp.cse,
    "releasing": lambda exprs: sp.cse(exprs, postprocess=cse_release_variables),
    "dummies": lambda exprs: sp.cse(exprs, sp.numbered_symbols(cls=sp.Dummy)),
}


@pytest.mark.parametrize(
    "pair",
    [
        (sp.Dummy("x"), sp.Dummy("x")),
        (x, sp.Symbol("x", positive=True)),
        (q, q.diff(t)),
        (q.diff(t, 2), t),
        (F(x, y).diff(x, y), F(x, y)),
        (F(x).diff(x).subs(x, 2 * y), y),
        (A[0], A[k]),
        (M[0, 1], M[1, 0]),
        (sp.sin(x), x),
        (SPACE.x, SPACE.y),
    ],
    ids=str,
)
def test_kinds_of_argument(pair, device):
    a, b = pair
    assert_array_equal(lambdify(pair, a - b**2, device=device)([1, 2], 3), [-8, -7])


@pytest.mark.parametrize(
    "args",
    ["x, y", ["x", y], sp.Matrix([x, y]), sp.Tuple(x, y), np.array([x, y]), {x: 0, y: 0}.keys()],
    ids=range(6),
)
def test_ways_to_list_arguments(args, device):
    assert lambdify(args, x - y, device=device)(1, 3) == -2


def test_names_stand_for_tables_and_matrices(device):
    assert lambdify("A M k", A[k] * sp.Trace(M), device=device)([1, 5], [[1, 0], [0, 2]], 1) == 15


def test_a_deferred_vector(device):
    vector = sp.DeferredVector("v")
    assert_array_equal(
        lambdify(vector, vector[0] - vector[2], device=device)([[1, 2], [0, 0], [5, 5]]), [-4, -3]
    )


@pytest.mark.parametrize(
    "make", [list, tuple, iter, deque, np.array, sp.Matrix, sp.Array, lambda v: sp.Tuple(*v)], ids=range(8)
)
def test_values_for_a_group(make, device):
    result = lambdify([z, (x, y)], (x - y) * z, device=device)(2, make([1, 4]))
    assert (result, result.shape) == (-6, ())


def test_groups_nest_and_unpack_along_the_first_axis(device, dtype):
    f = lambdify([[x, [y, z]], []], x - y * z, device=device)
    block = np.arange(10, dtype=dtype).reshape(5, 2).T
    assert_array_equal(f([2, block], []), 2 - block[0] * block[1], strict=True)


def test_a_matrix_of_symbols_is_passed_flat_or_by_rows(device):
    f = lambdify([sp.Matrix([[x, y], [z, t]])], [y, z], device=device)
    for value in ([1, 2, 3, 4], [[1, 2], [3, 4]], np.array([[1, 2], [3, 4]]), sp.Matrix([[1, 2], [3, 4]])):
        assert f(value) == [2, 3]
    stack = np.arange(12.0).reshape(2, 2, 3)
    assert_array_equal(f(stack), [stack[0, 1], stack[1, 0]])


def test_the_entries_of_a_matrix_symbol_as_arguments(device):
    assert lambdify(sp.Matrix(M), sp.Determinant(M), device=device)(1, 2, 4, 3) == -5


@pytest.mark.slow
def test_a_group_of_thousands(device):
    symbols, values = sp.symbols("p:1500"), np.arange(3000.0).reshape(1500, 2)
    f = lambdify([symbols], sp.Add(*symbols[::2]) - symbols[-1], device=device)
    assert_array_equal(f(values), values[::2].sum(0) - values[-1])


def test_keywords_follow_the_signature(device):
    odd, twins = sp.Symbol("lambda"), [sp.Dummy("d"), sp.Dummy("d")]
    f = lambdify([sp.Symbol("self"), odd, (x, y), *twins], [odd, y, twins[1]], device=device)
    names = list(inspect.signature(f).parameters)
    assert names == ["self", "arg_1", "arg_2", "arg_3", "arg_4"]
    assert f(**dict(zip(names[::-1], [6, 5, (3, 4), 2, 1], strict=True))) == [2, 4, 6]
    assert f(1, arg_2=(3, 4), arg_3=5, arg_4=6, **{"lambda": 2}) == [2, 4, 6]


def test_the_docstring_shows_what_is_small_enough():
    doc = lambdify([(x, y), q], {"key": sp.Matrix([x * y])}).__doc__
    assert "f((x, y), q(t))" in doc
    assert "x*y" in doc
    assert "x*y" not in lambdify([x, y], x * y, docstring_limit=2).__doc__
    assert "too large" in lambdify(x, doubling(x, 60)[0], docstring_limit=None).__doc__


def test_an_object_that_holds_a_function_can_be_copied(device):
    assert copy.deepcopy({"f": lambdify(x, 2 * x, device=device)})["f"](4) == 8


@pytest.mark.parametrize("cse", CSE.values(), ids=CSE)
def test_equations_of_motion(cse, device):
    kane = models.n_link_pendulum_on_cart(2, cart_force=False)
    rates = kane.u.diff(t)
    exprs = [kane.mass_matrix, kane.mass_matrix * rates - kane.forcing]
    args = [kane.q, kane.u, rates, sorted(exprs[1].free_symbols - {t}, key=str)]
    values = [np.linspace(0.3, 1.7, len(group)) + shift for shift, group in enumerate(args)]
    got = lambdify(args, exprs, cse=cse, device=device)(*values)
    for result, expected in zip(got, sp.lambdify(args, exprs)(*values), strict=True):
        assert_allclose(result, expected, rtol=1e-13)


@pytest.mark.parametrize("cse", CSE.values(), ids=CSE)
def test_cse_may_lift_an_index_out_of_its_sum_and_reuse_an_arguments_name(cse, device):
    x0, term, data = sp.Symbol("x0"), sp.exp(x * A[k]), np.linspace(0, 1, 5)
    exprs = [sp.Sum(term / (1 + term), (k, 0, n - 1)), sp.Trace(M.I * M.T) + sp.Determinant(M.I * M.T)]
    got = lambdify([x0, A, n, x, M], exprs, cse=cse, device=device)(9, data, 5, 2, [[1, 2], [0, 1]])
    assert_allclose(got, [np.sum(1 / (1 + np.exp(-2 * data))), -1], rtol=1e-14)


def test_assignments_take_effect_in_order(device):
    graph, value = doubling(x, 60)
    assignments = [(y, x), (x, x - 2), (x, graph), (y, y * x)]
    f = lambdify(x, None, cse=lambda _: (assignments, [x, y]), device=device)
    assert_allclose(f(3), [value, 3 * value], rtol=1e-13)


# SymPy stores these, or builds them, unlike its other nodes. Each has its value at x = 3 and y = 5.
ODD_NODES = {
    "generator": (sp.Poly(x**2 + y, x), 14),
    "coefficient": (sp.Poly(x * y + 1, y), 16),
    "pure": (sp.PurePoly(x**2 + y, x), 14),
    "zero": (sp.Poly(0, x), 0),
    "companion": (sp.Trace(CompanionMatrix(sp.Poly(z**2 + x * z + y, z))), -3),
    "equivalent": (sp.Piecewise((1, sp.Equivalent(x > 2.5, y > 9)), (7, True)), 7),
    "logaddexp": (logaddexp(x, y), np.logaddexp(3, 5)),
    "beta": (sp.betainc_regularized(x, 1, 0, 1 / y), 0.2**3),
}


@pytest.mark.parametrize(("expr", "expected"), ODD_NODES.values(), ids=ODD_NODES)
def test_a_symbol_that_is_bound_or_assigned_again_hides_its_argument(expr, expected, device):
    functions = [
        lambdify([x, y], F(x + 1), {"F": sp.Lambda(x, expr)}, device=device),
        lambdify([x, y], sp.Subs(expr, x, 3), device=device),
        assigning := lambdify([x, y], expr, cse=lambda same: ([(x, x + 1)], same), device=device),
        pickle.loads(pickle.dumps(assigning)),
    ]
    assert_allclose([f(2, 5) for f in functions], expected, rtol=1e-13)


def test_loops_over_polynomials_see_their_symbols(device):
    polynomials = sp.Poly(k * x, x), sp.PurePoly(k * y**2, y)
    sums = [sp.Sum(sp.UnevaluatedExpr(one), (k, 1, n)) for one in polynomials]
    assert lambdify([x, y, k, n], sums, device=device)(2, 3, 10, 4) == [20, 90]


@pytest.mark.parametrize(
    ("expr", "modules", "expected"),
    [
        (F(F(x)), {"F": sp.Lambda(y, y**2 + x)}, 38),
        (F(x, 5), [{"F": sp.Lambda((y, x), y - x)}, {"F": abs}, "numpy"], -3),
        (sp.Sum(F(k), (k, 1, 100)), {"F": sp.Lambda(y, x * y)}, 10100),
        (F(-x), {"F": sp.Abs}, 2),
        (implemented_function("G", sp.Lambda(y, y + 7))(x), {"G": abs}, 9),
        (sp.pi * x, {"pi": 3}, 6),
        (sp.I * x, {"I": 1j}, 2j),
        (x**3, {"sqrt": abs, "arcsin": abs, "F": abs}, 8),
        (x**3, types.ModuleType("mine"), 8),
    ],
    ids=range(9),
)
def test_custom_definitions(expr, modules, expected, device):
    assert lambdify(x, expr, modules, device=device)(2) == expected


def test_definitions_hold_inside_a_function_of_constants(device):
    exprs = [sp.zeta(sp.pi), sp.besselj(0, sp.sin(1))]
    f = lambdify([], exprs, {"pi": 3, "sin": sp.cos}, device=device)
    expected = [float(sp.zeta(3)), float(sp.besselj(0, sp.cos(1)))]
    assert_allclose([f(), pickle.loads(pickle.dumps(f))()], [expected] * 2, rtol=1e-14)
    with pytest.raises(alkajit.UnsupportedError, match="lerchphi"):  # only SymPy has it
        lambdify([], sp.lerchphi(0.5, 2, sp.pi), {"pi": 3})
    with pytest.raises(alkajit.UnsupportedError, match="redefines sqrt"):
        lambdify([], sp.zeta(sp.sqrt(5)), {"sqrt": abs})


@pytest.mark.gpu
def test_a_device_array_for_a_group():
    f, block = lambdify([[x, y], z], x - y * z), np.arange(10.0).reshape(2, 5)
    assert_array_equal(f(alkajit.to_device(block), 2).numpy(), block[0] - 2 * block[1])
    assert_array_equal(f([alkajit.to_device(block[0]), block[1]], 2).numpy(), block[0] - 2 * block[1])
    assert_array_equal(f(alkajit.to_device([5.0, 2.0]), block[0]).numpy(), 5 - 2 * block[0])
