"""Code that repeats, as loops over tables and as calls of shared functions.

Each launch is also interpreted, without either, and compared bit for bit.
"""

import random

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import alkajit
from alkajit.codegen import rerolling
from alkajit.codegen.gpu import sharing
from alkajit.codegen.machine import Machine
from alkajit.codegen.rerolling import costs
from alkajit.ir import Builder, Op, Term
from alkajit.optimize.reroll import reroll_sums
from tests.support import x, y
from tests.support.expressions import add, iterate, mul
from tests.support.programs import run
from tests.support.tiers import same_bits

POINTS = np.linspace(0.1, 0.9, 19)


@pytest.fixture
def loops(monkeypatch):
    """The runs that have become loops."""
    built, with_loops = [], rerolling.with_loops

    def recording(program, runs, places):
        built.extend(runs)
        return with_loops(program, runs, places)

    monkeypatch.setattr(rerolling, "with_loops", recording)
    return built


@pytest.fixture
def eagerly(monkeypatch):
    """Reroll short programs too, and at any cost."""
    monkeypatch.setattr(rerolling, "FIRST_LEVEL", 0)
    monkeypatch.setattr(costs.LoopCosts, "pays", lambda *_: True)


def call(function, *args):
    return function(*args, evaluate=False)


def random_steps(seed, u, v, scalars):
    """Steps of a few random shapes, which update a few values. It computes on arrays and on terms alike."""
    rng = random.Random(seed)
    count, is_sum = rng.randint(1, 3), rng.random() < 0.6
    state, shapes = [u * (k + 2) for k in range(count)], [rng.random() for _ in range(rng.randint(1, 3))]
    outputs = []
    for step in range(40):
        shape = random.Random(shapes[step % len(shapes)] if rng.random() < 0.98 else 0)
        values = [u, v, u * v, *([] if is_sum else state)]
        for _ in range(shape.randint(1, 4)):
            a, b = shape.choice(values[-3:]), shape.choice(values)
            constant = rng.choice([-1, 1]) * (0.5 if rng.random() < 0.1 else rng.uniform(0.1, 0.5))
            c = rng.choice(scalars) if shape.random() < 0.3 else constant
            a = -a if shape.random() < 0.2 else a
            values.append(
                shape.choice([a * c, a + c, b - a * c, c / (a * a + 1), (a * c) * (b * 0.25), -abs(a) + b])
            )
        for k in range(count):
            if shape.random() < 0.9:
                state[k] = state[k] + shape.choice(values[-2:]) * rng.uniform(-0.3, 0.3)
        if rng.random() < 0.02:
            outputs.append(rng.choice([values[-1], -state[0]]))
    return [*outputs, *state]


@pytest.mark.usefixtures("eagerly")
def test_random_steps_keep_their_bits(device, loops, rounds):
    values = [np.append(POINTS, [0.0, -0.0, np.inf]), np.append(POINTS[::-1], [-0.0, 1, 1]), 0.3, -0.7, 0.0]
    for seed in range(12 * rounds):
        builder = Builder()
        u, v, *scalars = (Term(builder, builder.input(number)) for number in range(5))
        program = builder.finish([term.position for term in random_steps(seed, u, v, scalars)], 5)
        with np.errstate(all="ignore"):
            expected = random_steps(seed, *values[:2], values[2:])
        got = run(program, *values, device=device, math="strict")
        assert all(same_bits(*pair).all() for pair in zip(got, expected, strict=True)), seed
    assert any(one.period > 1 for one in loops)
    assert any(len(one.steps[0].writes) > 1 for one in loops)
    assert len(loops) >= 6 * rounds


@pytest.mark.usefixtures("eagerly")
@pytest.mark.parametrize("math", ["safe", "fast"])
def test_a_mixture_and_its_slope_share_a_loop_over_the_scalars(device, dtype, math, loops):
    symbols = sp.symbols("a:24 m:24")
    numbers = np.random.default_rng(0).uniform(0.2, 1, 48).astype(dtype)
    terms = [a * sp.exp(-((x - m) ** 2)) for a, m in zip(symbols[:24], symbols[24:], strict=True)]
    slopes = [term * (x - m) for term, m in zip(terms, symbols[24:], strict=True)]
    f = alkajit.lambdify([x, *symbols], [add(*terms), add(*slopes)], device=device, math=math)
    values = (POINTS + 1).astype(dtype)
    offsets = values[:, None].astype(float) - numbers[24:]
    bells = numbers[:24] * np.exp(-(offsets**2))
    got = f(values, *numbers.tolist())
    assert_allclose(got, [bells.sum(1), (bells * offsets).sum(1)], 40 * np.finfo(dtype).eps)
    (loop,) = loops
    assert len(loop.steps) >= 20
    assert len(loop.steps[0].writes) == 2


@pytest.mark.usefixtures("eagerly")
@pytest.mark.parametrize("fixture", ["small_parameters", "outline_everything", None])
def test_a_reduction_reads_scalars_from_any_argument_buffer(device, loops, fixture, request):
    if fixture:
        request.getfixturevalue(fixture)
    symbols, poles = sp.symbols("p:600"), np.random.default_rng(1).uniform(1, 2, 600)
    used = random.Random(0).sample(range(600), 600 if fixture == "small_parameters" else 20)
    expr = add(*(call(sp.Pow, add(x, symbols[k]), -1) for k in used))
    got = alkajit.lambdify([x, *symbols], expr, device=device).sum(POINTS, *poles.tolist())
    assert_allclose(got, (1 / (POINTS[:, None] + poles[used])).sum(), 1e-13)
    assert loops


@pytest.mark.usefixtures("eagerly")
def test_constant_exponents_stay_out_of_tables(device, loops):
    exponents = [sp.Rational(k, 7) for k in range(1, 30) if k % 7]
    expr = add(*(call(sp.Pow, add(x, 1000 * k), power) for k, power in enumerate(exponents, 1)))
    expected = sum((POINTS + 1000 * k) ** float(power) for k, power in enumerate(exponents, 1))
    assert_allclose(alkajit.lambdify(x, expr, device=device)(POINTS), expected, 1e-13)
    assert not loops


@pytest.mark.usefixtures("eagerly")
def test_work_stays_behind_its_branch_and_outside_the_loop_over_points(loops):
    pieces = [(call(sp.exp, mul(k + 0.5, x)), call(sp.Lt, x, k / 40)) for k in range(1, 40)]
    got = alkajit.lambdify(x, call(sp.Piecewise, *pieces, (0, True)), math="strict")(POINTS + 0.001)
    assert_allclose(got, np.exp((np.floor((POINTS + 0.001) * 40) + 1.5) * (POINTS + 0.001)), 1e-13)
    expr = add(*(mul(x, add(y, k)) for k in range(1, 40)))
    got = alkajit.lambdify([x, y], expr, math="strict")(POINTS, POINTS[:, None])
    assert_allclose(got, POINTS * (39 * POINTS[:, None] + 780), 1e-14)
    assert not loops


@pytest.mark.usefixtures("eagerly")
def test_a_loop_that_all_terms_guard_stays_behind_its_branch(loops):
    k, n = sp.symbols("k n", integer=True)
    guarded = sp.Sum(sp.sin(k * x), (k, 0, n))
    terms = [sp.Piecewise((sp.exp(guarded / j), x > 5), (j * x, True)) for j in range(3, 33)]
    assert_allclose(alkajit.lambdify([x, n], add(*terms), math="strict")(POINTS, 1000), 525 * POINTS)
    assert not loops


def test_differences_of_like_terms_vanish_in_a_long_sum(device):
    factors = np.random.default_rng(4).uniform(0.1, 2, 600).tolist()
    terms = [call(sp.Pow, add(mul(c, x), mul(-1, mul(c, y))), 2) for c in factors]
    f = alkajit.lambdify([x, y], add(*terms), device=device)
    assert not f(POINTS, POINTS).any()
    assert_allclose(f(POINTS, POINTS + 1), np.square(factors).sum())


@pytest.mark.parametrize("sign", [1, -1])
def test_differences_vanish_in_a_long_sum_whose_constants_recur_with_either_sign(sign):
    def difference(c):
        return add(*(mul(factor, call(sp.exp, mul(sign * c, u))) for factor, u in ((c, x), (-c, y))))

    factors = np.random.default_rng(5).uniform(0.1, 2, 600).tolist()
    f = alkajit.lambdify([x, y], add(*(call(sp.tanh, difference(c)) for c in factors)))
    assert not f(POINTS, POINTS).any()


def test_a_long_sum_may_subtract_one_long_expression_in_each_term():
    builder = Builder()
    u = Term(builder, builder.input(0))
    subtracted = iterate(lambda v: v * v - u, u, 50)
    total = sum((abs(k + 0.5 - subtracted) for k in range(600)), u)
    program = reroll_sums(builder.finish([total.position], 1))
    assert len(program.nodes) < 200
    expected = abs(np.arange(600)[:, None] + 0.5 - iterate(lambda v: v * v - POINTS, POINTS, 50)).sum(0)
    assert_allclose(run(program, POINTS, math="strict")[0], POINTS + expected)


@pytest.mark.usefixtures("eagerly")
def test_a_loop_may_lie_inside_a_sum_or_follow_another(device, loops):
    k = sp.Symbol("k", integer=True)

    def poles(u):
        return add(*(call(sp.Pow, add(u, j), -1) for j in range(1, 21)))

    def expected(u):
        return sum(1 / (u + j) for j in range(1, 21))

    f = alkajit.lambdify(x, [sp.Sum(poles(k * x), (k, 1, 100)), poles(poles(x))], device=device)
    inside, following = f(POINTS)
    assert_allclose(inside, sum(expected(k * POINTS) for k in range(1, 101)), 1e-13)
    assert_allclose(following, expected(expected(POINTS)), 1e-13)
    assert len(loops) == 3


def test_an_unrolled_iteration_becomes_a_loop_again(device, loops):
    def step(state, sin=lambda angle: call(sp.sin, angle)):
        angle, speed = state
        speed = add(speed, mul(-0.01, sin(angle)))
        return add(angle, mul(0.01, speed)), speed

    angle, speed = POINTS, POINTS[::-1]
    got = alkajit.lambdify([x, y], iterate(step, (x, y), 200), device=device)(angle, speed)
    for _ in range(200):
        speed = speed - 0.01 * np.sin(angle)
        angle = angle + 0.01 * speed
    assert_allclose(got, [angle, speed], 0, 1e-13)
    assert sum(len(loop.steps) // loop.period for loop in loops) > 190


def test_terms_of_either_sign_make_one_short_loop(assemble):
    numbers = np.random.default_rng(2).uniform(-1, 1, (300, 3)).tolist()
    terms = [mul(a, call(sp.exp, mul(b, call(sp.Pow, add(x, c), 2)))) for a, b, c in numbers]
    ptx = alkajit.compile_cuda(add(*terms), [x], arch="sm_75").ptx
    assert ptx.count("fma.rn") < 200
    assert "call" not in ptx
    assemble(ptx, "sm_75")


def test_no_loop_repeats_work_that_two_sums_share(loops):
    rng = random.Random(3)
    shared = [call(sp.exp, mul(rng.random(), x)) for _ in range(100)]
    sums = [add(*(mul(rng.random(), term) for term in rng.sample(shared, 100))) for _ in range(2)]
    program = alkajit.lambdify(x, sums, math="strict").explain(POINTS)._program
    rolled = rerolling.reroll(program, Machine(False, 16, np.dtype(float), {0}))
    evaluations = len(rolled.positions(Op.EXP)) + sum(len(loop.steps) - 1 for loop in loops)
    assert evaluations == 100


@pytest.mark.parametrize("math", ["safe", "fast"])
def test_shared_functions_give_the_inlined_bits(device, dtype, math, monkeypatch):
    monkeypatch.setattr(sharing, "GPU_CACHE", 0)
    monkeypatch.setattr(sharing, "_LONG", 5)

    def outputs(m, u):
        return [
            1 / u,
            (u + 1) / (u + 9),
            m.sqrt(u),
            m.exp(u),
            m.log(u),
            m.sin(u),
            m.cos(u),
            m.tanh(u),
            u**0.3,
        ]

    exprs = [one for k in range(2, 6) for one in outputs(sp, x + k)]
    f, values = alkajit.lambdify(x, exprs, device=device, math=math), POINTS.astype(dtype)
    expected = [one for k in range(2, 6) for one in outputs(np, (values + k).astype(float))]
    assert_allclose(f(values), expected, *[20 * np.finfo(dtype).eps] * 2)
    if math == "safe":
        ptx = f.explain(values).ptx
        assert all(ptx.count(f"own_{name}") > 4 for name in ("div", "sqrt", "exp", "log", "tanh", "pow"))


def test_a_kernel_that_fits_the_cache_calls_nothing():
    ptx = alkajit.compile_cuda([sp.tanh(x + k) / (x + k) for k in range(20)], [x]).ptx
    assert "call" not in ptx
