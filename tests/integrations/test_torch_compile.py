"""The backward pass inside `torch.compile`, above all where the graph has outputs that are not used."""

import pytest
import sympy as sp

import alkajit
from alkajit.dispatch.flat_function import FlatFunction
from .test_torch import COLUMN, MATRIX, TABLE, a, assert_same, f, fresh_dynamo, new, reference, torch, x, y
from .test_torch import pytestmark as warning_filters

__all__ = ["fresh_dynamo", "new"]  # fixtures
pytestmark = [*warning_filters, pytest.mark.slow]

# At positive x the second result is NaN, and the third has no derivative by x.
several = alkajit.lambdify([x, a], [a * x**2, sp.sqrt(-x) * a, sp.besselj(x, a), a * sp.sin(x), x > 1])


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_backward_pass_differentiates_only_the_results_that_it_uses(new, dynamic):
    layer = compiled(lambda x, a: several(x, a), dynamic=dynamic)
    assert_same(lambda *v: layer(*v)[0], lambda x, a: a * x**2, new(5), new())
    assert_same(lambda *v: sum(layer(*v)[::3]), lambda x, a: a * x**2 + a * x.sin(), new(5), new())
    xs = new(5)
    assert torch.autograd.grad(layer(xs, new())[1].sum(), xs)[0].isnan().all()
    with pytest.raises(alkajit.UnsupportedError, match=r"derivative.*bessel"):
        layer(xs, new())[2].sum().backward()


@pytest.mark.parametrize("size", [0, 3])
def test_unused_outputs_may_differ_in_dtype_and_shape(new, size):
    g = alkajit.lambdify([x], [x**2, sp.sqrt(-x), sp.Matrix([x, 1 / x])])
    layer = compiled(lambda x: (*g(x), g(x)[1].half(), g(1j * x)[0]))
    assert_same(lambda x: layer(x)[0], torch.square, new(size))


def test_a_missing_derivative_of_the_only_output_is_refused_in_the_backward_pass(new):
    result = compiled(lambda x: several(x, 2.0)[2])(new(3))
    with pytest.raises(alkajit.UnsupportedError, match=r"derivative.*bessel"):
        result.sum().backward()


def test_an_unused_output_may_be_computed_from_a_result(new):
    root = alkajit.lambdify([x], sp.sqrt(-x))

    @compiled
    def loss_and_metrics(x, a):
        square, nan, bessel, *_ = several(x, a)
        return square.sum() + x.sum(), nan.mean(), 2 * bessel.T, root(x), root.sum(x), root.max(x)

    assert_same(lambda *v: loss_and_metrics(*v)[0], lambda x, a: (a * x**2 + x).sum(), new(2, 3), new(3))


def test_a_gradient_that_a_custom_function_adds_to_an_unused_output_counts(new):
    class Penalised(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, penalty):
            return value.clone()

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent, torch.ones(3, dtype=cotangent.dtype, device=cotangent.device)

    def model(x):
        penalty = f(x, 2.0, 0.5)
        return Penalised.apply(x, penalty), penalty

    xs = new(3)
    got = torch.autograd.grad(compiled(model)(xs)[0].sum(), xs)
    torch.testing.assert_close(got, torch.autograd.grad((xs + reference(xs, 2.0, 0.5)).sum(), xs))


@pytest.mark.parametrize("last", [2.0, float("nan")])
def test_a_cotangent_that_was_written_in_place_counts_unless_it_is_all_zeros(new, last):
    xs, scale = new(5), new()
    cotangent = torch.zeros_like(xs)
    cotangent[-1] = last
    (got,) = torch.autograd.grad(compiled(lambda x, a: several(x, a))(xs, scale)[0], xs, cotangent)
    torch.testing.assert_close(got, cotangent * 2 * scale * xs, equal_nan=True)


def test_if_all_outputs_are_used_the_kernels_are_those_outside_and_nothing_is_read(new, monkeypatch):
    g, values = alkajit.lambdify([x, a], [a * x**2, sp.sin(a * x)]), (new(5), new())
    losses = [torch.mul(*layer(*values)).sum() for layer in (g, compiled(lambda x, a: g(x, a)))]
    calls, call = [], FlatFunction.__call__
    monkeypatch.setattr(FlatFunction, "__call__", lambda self, v: calls.append(self) or call(self, v))
    monkeypatch.delattr("alkajit.arrays.torch.INTERNALS.norms")
    outside, inside = (torch.autograd.grad(loss, values) for loss in losses)
    assert calls == calls[:2] * 2
    assert all(map(torch.equal, outside, inside))


def test_gradients_have_their_arguments_dtypes_and_shapes(new):
    g = alkajit.lambdify([MATRIX, COLUMN, TABLE, x, y], MATRIX * COLUMN * (TABLE[2] * x + TABLE[0] * sp.I))
    matrices = new(3, 2, 2).detach().permute(2, 1, 0).requires_grad_()
    values = matrices, new(2, dtype=torch.float32), new(4), new(3), new(1)
    gradients = [
        torch.autograd.grad(layer(*values).abs().sum(), values) for layer in (g, compiled(lambda *v: g(*v)))
    ]
    torch.testing.assert_close(*gradients)


def test_a_derivative_inside_the_graph_is_differentiated_again(new):
    def slope(function):
        return lambda x, y: torch.func.grad(lambda x: function(x, y, 0.5).sum())(x)

    assert_same(compiled(slope(f)), slope(reference), new(3), new(3))


def test_a_cotangent_may_be_a_zero_without_memory(new):
    layer = compiled(lambda x, y: f(x, y, 0.5))
    assert_same(lambda *v: layer(*v).sgn(), lambda *v: reference(*v, 0.5).sgn(), new(3), new(3))


def test_an_exported_program_computes_values_and_refuses_a_backward_pass(new):
    class Model(torch.nn.Module):
        def forward(self, x):
            return f(x, 2.0, 0.5)

    result = torch.export.export(Model(), (new(3),)).module()(xs := new(3))
    torch.testing.assert_close(result, reference(xs, 2.0, 0.5))
    with pytest.raises(alkajit.UnsupportedError, match="has no derivative"):
        result.sum().backward()
