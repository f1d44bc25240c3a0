"""Results that are mostly the constant 0, whose zeros are no outputs of their kernels."""

import itertools

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import alkajit
from tests.support import skips_python, x, y
from tests.support.libraries import assert_holds, each, module_of, put, read
from tests.support.reductions import (
    ORDERED,
    assert_reduced,
    compiled,
    device_of,
    each_name,
    each_route,
    reduce,
    sample,
)

SHAPE = 35, 31


def entries(x, y, unit=1):
    return {(0, 1): x * y, (34, 30): -x * unit, (7, 7): 1, (20, 0): x * y}


def matrix(unit=1):
    return sp.ImmutableSparseMatrix(*SHAPE, entries(x, y, unit))


def dense(a, b, unit=1):
    expected = np.zeros(SHAPE + np.shape(a * b), np.result_type(a, unit))
    for place, value in entries(a, b, unit).items():
        expected[place] = value
    return expected


def test_only_the_nonzeros_are_outputs():
    routine = compiled((x, y), matrix())._function.dispatcher.specialization_for([1.0, 1.0]).routine
    assert routine.results[0].nonzeros == (1, 7 * 31 + 7, 20 * 31, 35 * 31 - 1)
    assert len(routine.program.outputs) == 4


@pytest.mark.parametrize("unit", [1, 1j])
def test_a_dense_jacobian_has_outputs_only_for_its_nonzeros(device, unit):
    q, values = sp.symbols("q:40"), unit * sample((40, 3))
    jacobian = alkajit.lambdify([q], [a * b for a, b in itertools.pairwise(q)], device=device).jacobian([q])
    expected, rows = np.zeros((39, 40, 3), values.dtype), np.arange(39)
    expected[rows, rows], expected[rows, rows + 1] = values[1:], values[:-1]
    flat = jacobian._function
    assert len(flat.formula.lower(transforms=flat.transforms).program.outputs) == 78
    assert_array_equal(jacobian(values), expected)
    assert_allclose(jacobian.sum(values), expected.sum(-1), 1e-15)
    second = np.zeros((39, 40, 1, 3))
    second[4, 5] = second[3, 3] = 1
    assert_array_equal(jacobian.jacobian([q[4]])(values), second.reshape(-1, 1, 3))


@each_route
@pytest.mark.parametrize("unit", [1, 1j])
def test_the_zeros_are_written_beside_other_results(library, unit, dtype):
    exprs = x + y, matrix(sp.sympify(unit)), sp.ImmutableSparseMatrix(40, 40, {})
    f = compiled((x, y), exprs, device=device_of(library))
    for shape in [(1,), (37,), (50,), (3, 5), (0,)]:
        a, b = sample(shape, dtype), sample(shape[-1:], dtype, 1)
        outs = [put(library, np.ones(one + shape, np.result_type(a, unit))) for one in ((), SHAPE, (40, 40))]
        f(put(library, a), put(library, b), out=outs)
        for got, expected in zip(outs, [a + b, dense(a, b, unit), 0], strict=True):
            assert_array_equal(read(got), expected)


@each("numpy", "cupy")
@pytest.mark.parametrize("order", [(1, 2, 0), (2, 1, 0)])
def test_the_zeros_are_written_in_any_layout(library, order):
    f, a = compiled((x, y), matrix()), sample(5)
    extents = np.array([*SHAPE, 5])[np.argsort(order)]
    whole = module_of(library).ones(tuple(extents + 1))
    for _ in range(3):
        whole[...] = 1
        f(put(library, a), 2.0, out=(out := whole[1:, 1:, 1:].transpose(order)))
        assert_array_equal(read(out), dense(a, 2.0))
        assert read(whole).sum() - read(out).sum() == pytest.approx(whole.size - out.size)


@each_route
def test_an_argument_may_lie_in_the_result(library):
    f, a = compiled((x, y), matrix(), device=device_of(library)), sample(37)
    for _ in range(3):
        out = put(library, a * np.ones((*SHAPE, 1)))
        assert_holds(f(out[3, 4], out[0, 1], out=out), dense(a, a))


def test_a_small_call_runs_no_python():
    f = alkajit.lambdify([x, y], [x, matrix()])
    for a in (3.0, sample(2), sample(3)):
        outs = [np.ones(np.shape(a)), np.ones(SHAPE + np.shape(a))]
        for _ in range(3):
            f(a, 2.0), f(a, 2.0, out=outs)
        outs[1].fill(1)
        assert skips_python(f, a, 2.0, out=outs)
        assert_array_equal(outs[1], dense(a, 2.0))
        assert skips_python(f, a, 2.0)
        assert_array_equal(f(a, 2.0)[1], dense(a, 2.0))


@each("numpy", "alkajit")
def test_a_graph_writes_the_zeros_at_each_launch(library):
    f, g, a = compiled((x, y), matrix()), compiled(x, x + 1), sample(37)
    values, out = put(library, a), put(library, np.ones((*SHAPE, 37)))
    with alkajit.capture() as graph:
        f(values, 2.0, out=out)
        g(out, out=out)
    for _ in range(2):
        graph.launch()
        assert_holds(out, dense(a, 2.0) + 1)


@each_route
@each_name
def test_the_zeros_are_reduced_too(library, name):
    for shape, axis in [((301,), 0), ((0, 5), 1 if name in ORDERED else 0)]:
        a = sample(shape)
        assert_reduced(reduce(library, matrix(), name, a, 1.0, axis=axis), name, dense(a, 1.0), axis + 2)


@each_route
@pytest.mark.parametrize("name", ["sum", "mean", "prod"])
def test_complex_zeros_and_false_conditions_are_reduced_too(library, name):
    conditions = sp.ImmutableDenseNDimArray([sp.false] * 1100 + [x > 0])
    for a in (sample((9, 5)), sample((0, 5))):
        numbers, counts = reduce(library, (matrix(sp.I), conditions), name, a, 1.0, axis=0)
        assert_reduced(numbers, name, dense(a, 1.0, 1j), 2)
        assert_reduced(counts, name, np.array([a > 9] * 1100 + [a > 0]), 1)
