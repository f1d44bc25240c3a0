"""`jacobian` and `hessian` as compiled functions. Their values are tested in tests/autodiff."""

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import skips_python, x, y, z

table = sp.IndexedBase("c", shape=(3,))
SIZE = 24
STATE = sp.symbols(f"u:{SIZE}")
RATES = [
    left - sp.sin(own) * right for left, own, right in zip((0, *STATE), STATE, (*STATE[1:], 1), strict=False)
]
STATES = np.random.default_rng(0).uniform(-1, 1, (SIZE, 4, 5))


def tridiagonal(states):
    """The Jacobian of `RATES`."""
    matrix, at = np.zeros((SIZE, *states.shape)), np.arange(SIZE)
    matrix[at, at] = -np.cos(states) * np.concatenate([states[1:], np.ones_like(states[:1])])
    matrix[at[1:], at[:-1]], matrix[at[:-1], at[1:]] = 1, -np.sin(states[:-1])
    return matrix


@pytest.fixture(params=[False, True], ids=["dense", "sparse"])
def banded(request, device):
    """That Jacobian compiled, and its entries at `STATES`."""
    jacobian = alkajit.lambdify([STATE], RATES, device=device).jacobian(STATE, sparse=request.param)
    matrix = tridiagonal(STATES)
    return jacobian, matrix[np.nonzero(matrix[..., 0, 0])] if request.param else matrix


def test_outputs_and_variables_are_flattened_in_c_order():
    outputs = {"one": x * y, "more": (sp.Matrix([[x, table[2]], [1, x**2]]), y * table[0])}
    f = alkajit.lambdify([x, y, table], outputs)
    assert f.jacobian([("y", x), table, x])(2, 3, [5, 6, 7]).tolist() == [
        [2, 3, 0, 0, 0, 3],
        [0, 1, 0, 0, 0, 1],
        [0, 0, 0, 0, 1, 0],
        [0, 0, 0, 0, 0, 0],
        [0, 4, 0, 0, 0, 4],
        [5, 0, 3, 0, 0, 0],
    ]
    assert f.jacobian(x)(np.ones((4, 1)), np.ones(5), [5, 6, 7]).shape == (6, 1, 4, 5)


def test_a_matrix_may_have_no_entries(device):
    f, xs = alkajit.lambdify([x, y], x * x + y, device=device), np.ones(3)
    assert (f.jacobian([])(xs, 2).shape, f.hessian([]).sum(xs, 2).shape) == ((1, 0, 3), (0, 0))
    linear = f.hessian([y], sparse=True)
    assert (linear(xs, 2).shape, linear.rows.shape, linear.columns.dtype) == ((0, 3), (0,), np.intp)
    assert alkajit.lambdify([x], [], device=device).jacobian([x])(xs).shape == (0, 1, 3)


def test_only_a_sparse_matrix_has_rows_and_columns_and_they_are_copies():
    f = alkajit.lambdify([x, y, z], x * z + y**3)
    sparse = f.hessian([x, y, z], sparse=True)
    sparse.rows[:] = sparse.columns[:] = 7
    assert (sparse.rows.tolist(), sparse.columns.tolist()) == ([0, 1, 2], [2, 1, 0])
    for other in (f, f.hessian([x]), sparse.jacobian([x])):
        with pytest.raises(AttributeError, match="sparse=True"):
            _ = other.rows


def test_chains_give_higher_derivatives():
    f = alkajit.lambdify([x, y], x**4 * y**2)
    assert f.value_and_grad([x, y]).jacobian([x, y])(1, 3).tolist() == [[36, 6], [108, 24], [24, 2]]
    assert f.jacobian([x]).hessian([x, y])(1, 3).tolist() == [[216, 72], [72, 8]]
    third = f.hessian([x, y], sparse=True).jacobian([y], sparse=True)
    assert (third.rows.tolist(), third(1, 3).tolist()) == ([0, 1, 2], [72, 8, 8])


def test_out_may_have_any_layout(banded):
    jacobian, expected = banded
    wide = np.full((*expected.shape[:-1], 11), np.nan)
    for out in (np.full(expected.shape, np.nan, order="F"), wide[::-1, ..., 1::2]):
        assert jacobian(STATES, out=out) is out
        np.testing.assert_allclose(out, expected, 1e-14)
    assert np.isnan(wide[..., ::2]).all()


@pytest.mark.auto_tier
@pytest.mark.parametrize("name", ["sum", "prod", "max", "argmin", "all"])
def test_structural_zeros_are_reduced_like_other_entries(banded, name):
    jacobian, expected = banded
    np.testing.assert_allclose(getattr(jacobian, name)(STATES, axis=0), getattr(expected, name)(-2), 1e-13)


def test_a_small_call_skips_python():
    jacobian, state = alkajit.lambdify([STATE], RATES, device="cpu").jacobian(STATE), STATES[:, 0, 0].copy()
    assert skips_python(jacobian.compile(state), state)
    jacobian(state).fill(np.nan)  # so that the next result's memory is not all zeros
    np.testing.assert_allclose(jacobian(state), tridiagonal(state), 1e-14)


def test_a_graph_fuses_a_jacobian_with_a_call_that_reads_it(device):
    place, fetch = (alkajit.to_device, alkajit.DeviceArray.numpy) if device == "cuda" else (np.array,) * 2
    matrix, points = sp.MatrixSymbol("J", 2, 2), STATES[:2].reshape(2, -1)
    jacobian = alkajit.lambdify([x, y], [x * sp.sin(y), y**2]).jacobian([x, y])
    determinant, arrays = alkajit.lambdify([matrix], sp.Determinant(matrix)), list(map(place, points))
    with alkajit.capture() as graph:
        result = determinant(jacobian(*arrays))
    graph.launch()
    np.testing.assert_allclose(fetch(result), 2 * points[1] * np.sin(points[1]), 1e-14)


def test_it_says_what_it_returns():
    f = alkajit.lambdify([x, y], x**2 * y)
    chain = f.hessian([x, y], sparse=True).jacobian([y])
    text = "Jacobian by (y) of the sparse Hessian by (x, y)"
    assert repr(chain) == f"<alkajit.CompiledFunction(x, y) -> {text}>"
    assert text in chain.__doc__
    assert text in chain._repr_html_()
    assert "st.global" in chain.explain(np.ones(9), 2.0).ptx


@pytest.mark.parametrize(
    ("method", "expr", "wrt", "message"),
    [
        ("hessian", [x, y], [x], "hessian needs a function of one number"),
        ("hessian", x > y, [x], "a condition has no Hessian"),
        ("jacobian", [x, x > y], [x], "a condition has no Jacobian"),
        ("jacobian", [x, sp.besselj(y, x)], [x, y], "besselj by its order"),
        ("hessian", sp.zeta(x * y), [y], "zeta by its exponent"),
        ("jacobian", x, [z], "z, in wrt, is not among the arguments"),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_what_is_refused_is_named_at_once(method, expr, wrt, message, sparse):
    with pytest.raises(alkajit.AlkajitError, match=message):
        getattr(alkajit.lambdify([x, y], expr), method)(wrt, sparse=sparse)


def test_a_derivative_that_is_not_needed_is_not_refused():
    f = alkajit.lambdify([x, y], sp.besselj(y, x) + sp.floor(sp.zeta(x)))
    assert f.hessian([x])(0, 0).tolist() == [[-0.5]]
    with pytest.raises(alkajit.UnsupportedError, match="besselj by its order"):
        f.jacobian([x]).jacobian([y])


def test_other_refusals():
    f = alkajit.lambdify([x, y], sp.im(x) * y)
    with pytest.raises(alkajit.UnsupportedError, match=r"entry \(0, 0\) is 0 for real arguments"):
        f.jacobian([x, y], sparse=True)(1j, 2)
    with pytest.raises(alkajit.UnsupportedError, match="has 2 outputs"):
        f.jacobian([x, y]).low_level_callable()
    with pytest.raises(alkajit.UnsupportedError, match="use `jacobian`"):
        f.jacobian([x]).value_and_grad([x])
    long = sp.IndexedBase("c", shape=(2049,))
    with pytest.raises(
        alkajit.UnsupportedError, match=r"(?s)dense Hessian of shape \(2049, 2049\).*sparse=True"
    ):
        alkajit.lambdify([long], long[0] ** 2).hessian([long])
