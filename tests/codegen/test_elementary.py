"""Our own elementary functions, and the approximations of fast math."""

import math
import re

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.codegen.cpu import elementwise, host
from alkajit.codegen.gpu import approximations, hooks, kernels
from alkajit.codegen.llvm.values import I32, Type, Value
from alkajit.codegen.ptx import libdevice, nvptx
from alkajit.frontend.formula import Formula
from alkajit.frontend.functions.table import ELEMENTARY
from alkajit.ir import Builder, Op
from alkajit.ir.analysis.ranges import Range, Ranges
from alkajit.runtime.cpu import target
from tests.support import exact, exact_expression, ulps, x, y, z
from tests.support.functions import call_of

k = sp.Symbol("k", integer=True)
EXPRESSIONS = {
    "sin": sp.sin(x),
    "cos": sp.cos(x),
    "exp": sp.exp(x),
    "log": sp.log(x),
    "rsqrt": 1 / sp.sqrt(x),
}
LIBM = {"ex2": "exp2f", "lg2": "log2f", "sin": "sinf", "cos": "cosf"}


def emulate_instruction(name, operand):
    if name in LIBM:
        return operand.of(operand.writer.call(operand.type, LIBM[name], [operand.value]))
    value = operand if name == "rcp" else operand.intrinsic("sqrt")
    value = value if name == "sqrt" else value.lift(1) / value
    return (value.bits() & -(2**32)).real() if value.type.element == "double" else value


def lane_by_lane(formula, is_pair):
    def apply(*operands):
        first = operands[0]
        writer, (element, lanes) = first.writer, first.type
        vector = Value(Type(element, lanes * (1 + is_pair)), "poison")
        for lane in range(lanes):
            result = formula(*(operand.lane(I32.constant(lane)) for operand in operands))
            for half, part in enumerate([result.half(0), result.half(1)] if is_pair else [result]):
                vector = writer.emit(
                    vector.type, f"insertelement {vector}, {part.value}, i32 {lane + half * lanes}"
                )
        return first.of(vector)

    return apply


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulated", marks=pytest.mark.compiled_only),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """The targets, and "emulated", which runs the GPU's inline lowerings on the CPU."""
    if request.param != "cuda" and not host.detect_host().fuses:
        pytest.skip("this processor keeps the library's functions")
    if request.param != "emulated":
        return request.param

    usual, gpu = host.Host.hooks, hooks.HOOKS

    def emulated(tables, element):
        return {op: lane_by_lane(formula, op in (Op.SIN, Op.COS)) for op, formula in tables[element].items()}

    def emulated_hooks(self, lanes):
        cpu = usual(self, lanes)
        return cpu._replace(
            lowerings={name: table | emulated(gpu.lowerings, name) for name, table in cpu.lowerings.items()},
            approximations={name: emulated(gpu.approximations, name) for name in gpu.approximations},
        )

    monkeypatch.setattr(host.Host, "hooks", emulated_hooks)
    monkeypatch.setattr(approximations, "instruction", emulate_instruction)
    monkeypatch.setattr(elementwise, "_REGISTERS_IN_FLIGHT", 1)
    return "cpu"


def hard_values(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    binades = np.arange(info.minexp - info.nmant, info.maxexp)
    sizes = np.ldexp(rng.uniform(1, 1.99, binades.size), binades)
    if name in ("log", "rsqrt"):
        values = [sizes, rng.uniform(0.5, 2, 500), 1 + rng.normal(size=200) * 10 ** rng.uniform(-16, -1, 200)]
    elif name == "exp":
        ends = np.log([float(info.smallest_subnormal), float(info.tiny), float(info.max)])
        values = [sizes[sizes < 1e6], -sizes[sizes < 1e6], *rng.normal(ends, 1, (200, 3)).T]
        values.append(rng.uniform(ends[0], ends[2], 500))
    else:
        zeros = [float(mp.pi / 2 * int(count)) for count in 2 ** rng.uniform(0, 45, 500)]
        nearest = {"float64": 6381956970095103 * 2.0**797, "float32": 16367173 * 2.0**72}[dtype]  # to a zero
        values = [sizes * rng.choice([-1, 1], sizes.size), rng.uniform(-9, 9, 500), zeros, [nearest]]
    return rng.permutation(np.concatenate(values)).astype(dtype)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_within_two_ulp_at_every_size(name, device, dtype):
    f, values = alkajit.lambdify(x, EXPRESSIONS[name], device=device), hard_values(name, dtype)
    assert ulps(f(values), exact_expression([x], EXPRESSIONS[name], values)).max() <= 2

    largest = np.finfo(dtype).max
    edges = np.array([0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1, -1, -1e-40, largest, -largest], dtype)
    with np.errstate(all="ignore"):
        got, expected = f(edges), sp.lambdify(x, EXPRESSIONS[name], "numpy")(edges.astype(float))
    assert ulps(got, expected).max() <= 2
    assert np.array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


with_avx512 = pytest.mark.skipif(host.detect_host().vector_bytes < 64, reason="needs AVX-512")


@with_avx512
@pytest.mark.compiled_only
@pytest.mark.parametrize("name", ["sin", "exp", "log"])
def test_the_versions_without_avx512(name, dtype, monkeypatch):
    monkeypatch.setattr(target, "detect_host", lambda: host.Host("x86-64-v3", "", 32, "d", True))
    test_within_two_ulp_at_every_size(name, "cpu", dtype)


@with_avx512
@pytest.mark.parametrize(("name", "limit"), [("erf", 2.5), ("tanh", 2)])
def test_odd_functions_that_level_off_at_one(name, limit, dtype):
    rng, info = np.random.default_rng(3), np.finfo(dtype)
    sizes = 2 ** rng.uniform(info.minexp - info.nmant, 6, 300)
    values = np.concatenate([sizes, rng.uniform(0, 1, 500), rng.uniform(1, 22, 1000)]).astype(dtype)
    f = alkajit.lambdify(x, getattr(sp, name)(x), device="cpu")
    assert ulps(got := f(values), exact(getattr(mp, name), values)).max() <= limit
    assert got.max() == 1
    assert np.array_equal(f(-values), -got)
    edges = f(np.array([-0.0, 0, info.max, -np.inf, np.nan], dtype))
    assert repr(edges.tolist()) == "[-0.0, 0.0, 1.0, -1.0, nan]"


@with_avx512
def test_tanh_never_falls_on_its_way_to_one(dtype):
    got = alkajit.lambdify(x, sp.tanh(x), device="cpu")(np.linspace(1, 22, 10**5, dtype=dtype))
    assert np.diff(got).min() == 0


@with_avx512
def test_a_power_is_within_one_ulp_up_to_the_ends_of_the_range(dtype):
    rng, info = np.random.default_rng(4), np.finfo(dtype)
    sizes = 2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 500)
    bases = np.concatenate([sizes, rng.uniform(0.7, 1.5, 1000), rng.normal(1, 1e-3, 200)]).astype(dtype)
    exponents = (rng.uniform(-1.1, 1.02, bases.size) * np.log(info.max) / np.log(bases)).astype(dtype)
    got = alkajit.lambdify([x, y], x**y, device="cpu")(bases, exponents)
    assert ulps(got, exact(mp.power, bases, exponents)).max() <= 1


@with_avx512
def test_exact_and_special_powers(dtype):
    f, info = alkajit.lambdify([x, y], x**y, device="cpu"), np.finfo(dtype)
    pairs = [(a, n) for a in range(-99, 100) for n in range(54) if abs(a) ** n < 2 ** (info.nmant + 1)]
    assert f(*np.array(pairs, dtype).T).tolist() == [a**n for a, n in pairs]
    sizes = [0, 0.5, 1, 2, 3, 2.5, 2.0**info.nmant + 1, info.smallest_subnormal, info.max, math.inf, math.nan]
    edges = np.array([*sizes, *np.negative(sizes)], dtype)
    with np.errstate(all="ignore"):
        expected = np.array([[np.float64(a) ** np.float64(b) for b in edges] for a in edges])
    assert ulps(got := f(edges[:, None], edges), expected).max() <= 1
    assert np.array_equal(np.signbit(got)[expected == 0], np.signbit(expected[expected == 0]))


def test_a_value_depends_on_neither_its_partner_nor_its_neighbours(device, dtype):
    exprs = [sp.sin(x), sp.cos(x), sp.exp(x), sp.log(x)]
    values = np.random.default_rng(1).uniform(0.1, 50, 600).astype(dtype)
    mixed = values.copy()
    mixed[::3] = np.resize([1e30, np.nan, -np.inf, 0], 200)
    together = alkajit.lambdify(x, exprs, device=device)(mixed)
    for expr, got in zip(exprs, together, strict=True):
        alone = alkajit.lambdify(x, expr, device=device)(values)
        assert np.array_equal(got[mixed == values], alone[mixed == values]), expr


def _cases(*pairs):
    return sp.Piecewise(*pairs, (y, True))


PARTNERS = {  # with the number of evaluations
    "side by side": ([sp.sin(x), sp.cos(x)], 1),
    "of two operands": ([sp.sin(x), sp.cos(y)], 2),
    "in one branch": ([_cases((sp.sin(x) + 2 * sp.cos(x), y > 1))], 1),
    "in two selects on one condition": ([_cases((sp.sin(x), y > 1)), _cases((sp.cos(x), y > 1))], 1),
    "before a branch": ([sp.cos(x), _cases((sp.sin(x), y > 1))], 1),
    "after a branch": ([_cases((sp.sin(x), y > 1)), sp.cos(x)], 2),
    "in two branches": ([_cases((sp.sin(x), y > 1), (sp.cos(x), y < 0.5))], 2),
    "in a loop": ([sp.Sum(sp.sin(k * x) + y * sp.cos(k * x), (k, 1, sp.floor(y) + 2))], 1),
}


@pytest.mark.parametrize("case", PARTNERS)
def test_a_sine_and_its_cosine_share_an_evaluation(case, device):
    exprs, evaluations = PARTNERS[case]
    xs, ys = np.linspace(0.1, 0.7, 48), np.repeat([0.25, 0.75, 1.5], 16)
    expected = [
        [float(expr.subs({x: a, y: b}).doit()) for expr in exprs]
        for a, b in zip(xs[::16], ys[::16], strict=True)
    ]
    got = np.array(alkajit.lambdify([x, y], exprs, device=device)(xs, ys))
    np.testing.assert_allclose(got.T[::16], expected, 1e-14)
    kernel = kernels.flat_kernel(Formula([x, y], exprs).lower().program, np.dtype(float), 90)
    assert sum("sincos" in line for line in kernel.lines) == evaluations


def test_fast_math_keeps_its_bounds(device, dtype):
    """Errors count in units of the precision's epsilon: of the value, and of 1 where that is larger."""
    exprs = [y / x, sp.sqrt(x), 1 / sp.sqrt(y), sp.exp(-y), sp.log(x), sp.sin(x), sp.cos(x), sp.tanh(y - 2)]
    xs, ys = np.random.default_rng(2).uniform([0.01, 0.01], [4000, 4], (300, 2)).T.astype(dtype)
    results = [
        alkajit.lambdify([x, y], part, device=device, math="fast")(xs, ys) for part in (exprs[:1], exprs[1:])
    ]
    for number, (expr, got) in enumerate(zip(exprs, [*results[0], *results[1]], strict=True)):
        expected = exact_expression([x, y], expr, xs, ys)
        scale = np.maximum(abs(expected), number >= 4 and dtype == "float32")
        assert (abs(got - expected) / scale).max() <= 8 * np.finfo(dtype).eps, expr


def test_fast_math_keeps_zeros_and_integers(device, dtype):
    exprs = [sp.floor(x / y), sp.floor(sp.sqrt(x)), sp.sqrt(y - 1), sp.exp(-1000 * y)]
    integers = np.arange(1, 2000, dtype=dtype)
    quotient, root, edge, tail = alkajit.lambdify([x, y], exprs, device=device, math="fast")(
        integers**2, integers
    )
    assert np.array_equal([quotient, root], [integers, integers])
    assert edge[0] == 0
    assert not tail.any()


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_121"])
def test_fast_math_assembles(arch, dtype, assemble):
    exprs = [call_of(name)[1] for name in ELEMENTARY]
    assemble(alkajit.compile_cuda(exprs, [x, y, z], arch=arch, dtype=dtype, math="fast").ptx, arch)


def test_fast_math_has_no_slow_paths(dtype):
    exprs = [y / x, sp.sqrt(x), sp.exp(y), sp.sin(x)]
    ptx = alkajit.compile_cuda(exprs, [x, y], dtype=dtype, math="fast").ptx
    assert not re.search(r"(div|sqrt|rcp)\.rn|call", ptx)
    assert ptx.count("bra") == alkajit.compile_cuda(x + y, [x, y]).ptx.count("bra")


def test_sines_share_one_slow_path_and_need_no_libdevice(dtype, monkeypatch):
    monkeypatch.setattr(libdevice, "locate", None)
    program = Formula([x], [sp.sin(n * x) for n in range(1, 9)]).lower().program
    ptx = nvptx.compile_ptx(kernels.flat_kernel(program, np.dtype(dtype), 90), 90).ptx
    assert len(set(re.findall(r"\.func .* (\w+)\(", ptx))) == 1
    assert ("f64" in ptx) == (dtype == "float64")


def test_the_range_of_a_reciprocal_square_root():
    builder = Builder()
    root = builder.apply(Op.RSQRT, builder.input(0))
    assert Ranges(builder.__getitem__, {0: Range(4, 16)})[root] == Range(0.25, 0.5)
    assert Ranges(builder.__getitem__, {})[root] == Range(0)
