"""Loops that no frontend makes yet: with continue conditions, nonlinear steps, and slots that interact."""

import numpy as np
import pytest

from alkajit.autodiff.jacobian import jacobian
from alkajit.ir import Builder, Op, Term
from alkajit.ir.analysis.sensitivity import must_keep_rounding
from alkajit.ir.analysis.taint import tainted
from alkajit.ir.loops import Loop
from tests.support.programs import new_loop, run, traced

MATH = pytest.mark.parametrize("math", ["strict", "safe", "fast"])
# Neighbours, which share a SIMD vector or a warp, need very different numbers of iterations.
SQUARES = np.resize([1, 1e12, 2, 1e-9, 0.3, 4e5, 17], 37)


def newton_root(a):
    loop = new_loop(a)
    x = loop.carry(a + 1)
    step = (x * x - a) / (2 * x)
    return list(loop.finish(100, [x - step], condition=abs(step) > 1e-12 * x))


def exponential_series(x, y):
    """exp(x*y), to the first term that is too small to count."""
    loop = new_loop(x)
    total, term = loop.carry(0), loop.carry(1)
    next_term = term * (x * y) / (loop.counter.apply(Op.TO_REAL) + 1)
    return [loop.finish(200, [total + term, next_term], condition=abs(term) > 1e-30)[0]]


def halvings(x):
    """x halved until it is below 1, at least once and at most 20 times, and how often that was."""
    loop = new_loop(x)
    value, count = loop.carry(x), loop.carry(0)
    return list(loop.finish(20, [value * 0.5, count + 1], condition=value * 0.5 >= 1))


def with_two_derivatives(function, *values, **options):
    """The value, and the first and second derivatives by the first input."""
    first = jacobian(program := traced(function), [0])
    return [run(one, *values, **options)[0] for one in (program, first, jacobian(first, [0]))]


@pytest.mark.parametrize("operands", ["knab", "knabc", "knabcd", "knabcde"])
def test_the_view_of_a_loop_keeps_every_operand(operands):
    loop = Loop.of(operands)
    assert "".join(loop.operands) == operands
    assert len(loop.initial) == len(loop.next) == len(loop.slots)
    assert (loop.condition is None) == (len(operands) % 2 == 0)


@MATH
def test_newtons_iteration_and_its_derivatives(device, math):
    got = with_two_derivatives(newton_root, SQUARES, device=device, math=math)
    np.testing.assert_allclose(got[0], np.sqrt(SQUARES), 4e-16)
    np.testing.assert_allclose(got[1:], [0.5 * SQUARES**-0.5, -0.25 * SQUARES**-1.5], 1e-13)


def test_newtons_iteration_in_float32(device):
    squares = SQUARES.astype(np.float32)
    got = with_two_derivatives(newton_root, squares, device=device)
    np.testing.assert_allclose(got, [SQUARES**0.5, 0.5 * SQUARES**-0.5, -0.25 * SQUARES**-1.5], 1e-6)


@MATH
@pytest.mark.parametrize(
    "y", [1.5, np.full(37, 1.5), np.array([[0.5], [1.5]])], ids=["scalar", "array", "grid"]
)
def test_a_series_of_data_dependent_length_and_its_derivatives(y, device, math):
    x = np.resize([0.001, 20, -0.5, 3, 0.1], 37)
    got = with_two_derivatives(exponential_series, x, y, device=device, math=math)
    np.testing.assert_allclose(got, [y**order * np.exp(x * y) for order in range(3)], 1e-14)


def test_each_point_keeps_the_derivative_of_its_own_last_iteration(device, dtype):
    x = np.resize([0.5, 3, 1000, 1e9, 40], 37).astype(dtype)
    counts = np.clip(np.floor(np.log2(x)) + 1, 1, 20)
    np.testing.assert_array_equal(run(traced(halvings), x, device=device), [x / 2**counts, counts])
    np.testing.assert_array_equal(run(jacobian(traced(halvings), [0]), x, device=device), [2**-counts, 0 * x])


def test_a_loop_that_depends_on_one_axis_or_on_scalars_alone(device, dtype):
    program = traced(lambda a, b, x: [newton_root(a)[0] * x + newton_root(b)[0]])
    a, x = SQUARES[:, None].astype(dtype), np.linspace(1, 2, 5000, dtype=dtype)
    got = run(jacobian(program, [0, 1]), a, 4.0, x, device=device)
    np.testing.assert_allclose(got[0], 0.5 * x / np.sqrt(a), 1e-6)
    np.testing.assert_allclose(got[1], 0.25, 1e-6)


def test_a_loop_in_a_branch_leaves_the_other_branch_alone(device):
    x = np.resize([4.0, -1, 9, -3, 0.25], 37)
    got = with_two_derivatives(lambda x: [(x > 0).choose(newton_root(x)[0], x * x)], x, device=device)
    size = abs(x)
    expected = np.where(x > 0, [size**0.5, 0.5 * size**-0.5, -0.25 * size**-1.5], [x * x, 2 * x, 2 + 0 * x])
    np.testing.assert_allclose(got, expected, 1e-13)


@MATH
def test_an_inner_loop_reads_what_the_outer_one_carries(device, math):
    def roots_until_below_two(a):
        loop = new_loop(a)
        (root,) = newton_root(loop.carry(a))
        return list(loop.finish(10, [root], condition=root >= 2))

    a, p = np.resize([3.0, 1e6, 10, 200], 37), np.resize([1 / 2, 1 / 32, 1 / 4, 1 / 8], 37)
    got = with_two_derivatives(roots_until_below_two, a, device=device, math=math)
    np.testing.assert_allclose(got, [a**p, p * a ** (p - 1), p * (p - 1) * a ** (p - 2)], 1e-12)


def test_compensation_does_not_confuse_the_slots_of_nested_loops(device):
    def repeated_cubes(x):
        outer, inner = new_loop(x), new_loop(x)
        outer.carry(0)
        base = outer.carry(x)
        (cube,) = inner.finish(3, [inner.carry(1) * base])
        return [outer.finish(2, [x, cube])[1]]

    x = np.linspace(0.5, 2, 37)
    np.testing.assert_allclose(run(traced(repeated_cubes), x, device=device)[0], x**9, 2e-15)


def test_compensation_leaves_an_iteration_that_corrects_its_own_errors(device):
    def fixed_point(start):
        loop = new_loop(start)
        x = loop.carry(start)
        return list(loop.finish(200, [x + (x.apply(Op.COS) - x) * 0.75]))

    (got,) = run(traced(fixed_point), np.linspace(1e10, 3e10, 37) / 7, device=device)
    np.testing.assert_allclose(got, 0.7390851332151607, 4e-16)


def test_compensation_leaves_slots_that_add_each_other(device):
    def fibonacci(x):
        loop = new_loop(x)
        a, b = loop.carry(x), loop.carry(x)
        return [loop.finish(30, [b, a + b])[0]]

    x = np.linspace(0.1, 1, 37)
    np.testing.assert_allclose(run(traced(fibonacci), x, device=device)[0], 1346269 * x, 2e-15)


def test_a_sum_with_a_continue_condition_is_compensated(device):
    def tenths(n):
        loop = new_loop(n)
        is_unfinished = loop.counter.apply(Op.TO_REAL) + 1 < n
        return list(loop.finish(10**6, [loop.carry(0) + 0.1], is_unfinished))

    n = np.resize([1e5, 10, 3e4], 37)
    np.testing.assert_allclose(run(traced(tenths), n, device=device)[0], n * 0.1, 3e-16)


def test_what_reaches_a_singularity_in_a_later_iteration_keeps_its_rounding(device):
    def roots(x, y):
        loop = new_loop(x)
        radicand, _ = loop.carry(1), loop.carry(0)
        return [loop.finish(2, [x * x - y, radicand.apply(Op.SQRT)])[1]]

    program, x = traced(roots), np.linspace(0.1, 1, 37)
    assert Op.MUL in {program.nodes[position].op for position in must_keep_rounding(program)}
    np.testing.assert_array_equal(run(program, x, x * x, device=device)[0], 0)


def test_a_marked_value_in_the_continue_condition_taints_the_results(device):
    builder = Builder()
    x, limit, mark = (Term(builder, builder.input(number)) for number in range(3))
    loop = new_loop(x)
    doubled = loop.carry(x) * 2
    (result,) = loop.finish(10, [doubled], condition=doubled < limit)
    taint = tainted(builder, [result.position], {1: mark}.get)
    program = builder.finish([taint.choose(1, 0).position], 3)
    marks = np.resize([0.0, 1, 1], 37)
    np.testing.assert_array_equal(run(program, np.ones(37), SQUARES, marks, device=device)[0], marks)
