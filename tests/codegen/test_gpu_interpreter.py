"""The GPU's interpreter: on a GPU, and simulated on the CPU."""

import dataclasses
import gc
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import alkajit
from alkajit.codegen.abi import ArgumentPacker
from alkajit.codegen.gpu.kernels import compile_kernel
from alkajit.codegen.interpreter.gpu_code import TRAITS
from alkajit.codegen.interpreter.gpu_kernels import map_kernel, reduce_kernel
from alkajit.codegen.ptx import ptxas
from alkajit.codegen.results import element_dtype
from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.formulas import MIN_FORMULAS
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.cpu.target import CpuTarget, cpu_target
from alkajit.runtime.cuda.device import open_gpu
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.target import GpuTarget
from tests.support import x, y
from tests.support.simulated_gpu import simulate
from .test_interpreter import (
    assert_same_bits,
    edge_values,
    every_operation,
    flat_signature,
    launch,
    random_program,
    random_view,
    sum_with_all_terms_live,
)

pytestmark = pytest.mark.compiled_only

k, n = sp.symbols("k n", integer=True)


@pytest.fixture
def target(device, monkeypatch):
    if device == "cpu":
        simulate(monkeypatch)
    return cpu_target() if device == "cpu" else GpuTarget(open_gpu(0))


@pytest.fixture
def interpreted(target, monkeypatch):
    """Put the interpreter in the place of every compiled kernel."""
    monkeypatch.setattr(type(target), "compile", type(target).interpret)
    monkeypatch.setattr(type(target), "compile_reduction", None)


def launch_on(target, kernel, signature, values):
    count = values[0].size
    if isinstance(target, CpuTarget):
        return launch(kernel, signature, values, count)
    results = [np.zeros(count, element_dtype(result, signature.dtype)) for result in signature.results]
    held = [alkajit.to_device(value) if np.ndim(value) else value for value in (*values, *results)]
    words, arrays = [getattr(value, "ptr", value) for value in held], len(signature.arrays)
    packer = ArgumentPacker(signature, [count], [[0]] * arrays, [()] * arrays)
    kernel(packer, range(len(words)), count)(words, LEGACY)
    return [result.numpy() for result in held[len(values) :]]


def assert_tiers_agree(target, program, signature, values):
    hashed = HashedProgram(program)
    kernels = target.interpret(hashed, signature), target.compile(hashed, signature)
    assert_same_bits(program, *(launch_on(target, kernel, signature, values) for kernel in kernels))


@pytest.mark.parametrize(("dtype", "real"), [("f8", Kind.REAL), ("f4", Kind.REAL), ("f4", Kind.DOUBLE)])
def test_every_operation_has_the_compiled_bits_at_edge_values(target, dtype, real):
    program, edges = every_operation(real), edge_values("f8" if real is Kind.DOUBLE else dtype)
    columns = [grid.ravel() for grid in np.meshgrid(edges, edges, edges)]
    assert_tiers_agree(target, program, flat_signature(program, dtype, columns), columns)


def with_operands_from_anywhere(ops, numbers):
    """A program that applies each operation to each mix of an input, the last result and constants."""
    nodes = [Node(Op.INPUT, (), 0), *(Node(Op.CONST, (), Constant.of(number)) for number in numbers)]
    outputs = []
    for op in ops:
        for args in itertools.product(range(-1, len(numbers) + 1), repeat=len(op.spec.operands)):
            if min(args) <= 0 and (len(args) < 3 or min(args[:2]) <= 0):
                nodes.append(Node(Op.NEG, (0,)))
                nodes.append(Node(op, tuple(len(nodes) - 1 if arg < 0 else arg for arg in args)))
                outputs.append(len(nodes) - 1)
    return Program((), (), 1, frozenset()).with_nodes(nodes, outputs)


def test_operands_may_come_from_anywhere(target, dtype):
    program = with_operands_from_anywhere([Op.ADD, Op.MUL, Op.DIV, Op.MULADD, Op.FMA, Op.MIN], [0.3, -7])
    values = [np.random.default_rng(0).normal(size=99).astype(dtype)]
    assert_tiers_agree(target, program, flat_signature(program, dtype, values), values)


@pytest.mark.gpu
@pytest.mark.parametrize("is_approximate", [False, True])
@pytest.mark.parametrize("arity", [1, 2])
def test_libdevice_and_approximations_have_the_compiled_bits(dtype, arity, is_approximate):
    ops = [Op.DIV, Op.SQRT, *(op for op in Op if op.spec.libm_name)]
    ops = [
        op
        for op in ops
        if len(op.spec.operands) == arity and (op in TRAITS.approximated or not is_approximate)
    ]
    program = with_operands_from_anywhere(ops, [0.3, 2, -1234.567])
    program = dataclasses.replace(program, is_approximate=is_approximate)
    rng = np.random.default_rng(0)
    values = [
        np.array([*edge_values(dtype), *rng.normal(size=20_000) * 10 ** rng.uniform(-3, 3, 20_000)], dtype)
    ]
    assert_tiers_agree(GpuTarget(open_gpu(0)), program, flat_signature(program, dtype, values), values)


def test_random_loops_and_branches_have_the_compiled_bits(target, request):
    for seed in range(6 * request.config.getoption("--rounds")):
        program, rng, dtype = random_program(seed), np.random.default_rng(seed), ["f8", "f4"][seed % 2]
        count = int(rng.integers(1, 900))
        values = [np.linspace(-4, 4, count).astype(dtype), rng.normal(size=count).astype(dtype), 1.25]
        signature = flat_signature(program, dtype, values[:2])
        assert_tiers_agree(target, program, signature._replace(operands=(*signature.operands, None)), values)


@pytest.mark.usefixtures("interpreted")
def test_random_layouts_and_dtypes(device):
    rng, outputs = np.random.default_rng(0), [x / 2 + y, x < y, x + sp.I * y / 2, sp.Matrix([[x, 0], [y, 3]])]
    functions = [alkajit.lambdify([x, y], output, dtype="f8", device=device) for output in outputs]
    cupy = device == "cuda" and pytest.importorskip("cupy")

    def placed(view):
        """The view itself, or one on the GPU with its strides."""
        if not cupy:
            return view
        whole = cupy.asarray(view.base.ravel())
        first = whole.data + (view.ctypes.data - view.base.ctypes.data)
        return cupy.ndarray(view.shape, view.dtype, first, view.strides)

    for code in "dfqihbQIHB?" + "e" * bool(cupy):
        shape = tuple(rng.permutation([rng.integers(1, 600), *rng.integers(1, 5, rng.integers(3))]))
        a, b = random_view(rng, shape, code), random_view(rng, [rng.choice([1, size]) for size in shape], "d")
        p, q = np.broadcast_arrays(a.astype("f8"), b)
        expected = [p / 2 + q, p < q, p + 0.5j * q, np.array([[p, 0 * p], [q, 0 * p + 3]])]
        for f, one in zip(functions, expected, strict=True):
            for out in None, placed(random_view(rng, one.shape, one.dtype)):
                got = f(placed(a), placed(b), out=out)
                assert_array_equal(got.get() if cupy else got, one)


@pytest.mark.usefixtures("interpreted")
def test_results_may_replace_the_inputs(device):
    place = alkajit.to_device if device == "cuda" else np.array
    a, b = place(np.arange(1001.0)), place(np.ones(1001))
    alkajit.lambdify([x, y], [2 * x, y + 1], device=device)(a, b, out=[b, a])
    got = [one.numpy() if device == "cuda" else one for one in (b, a)]
    assert_array_equal(got, [2 * np.arange(1001), np.full(1001, 2)])


def test_thousands_of_live_values(target):
    program, values = sum_with_all_terms_live(3000), [np.arange(333.0)]
    signature = flat_signature(program, "f8", values)
    (got,) = launch_on(target, target.interpret(HashedProgram(program), signature), signature, values)
    assert_array_equal(got, 3001 * (values[0] + 1500))


@pytest.mark.gpu
def test_a_long_tape_serves_any_stream_and_outlives_its_function(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(GpuTarget, "compile", GpuTarget.interpret)
    values = cupy.linspace(0, 1, 2**18)
    cupy.cuda.runtime.deviceSynchronize()

    def evaluate(seed):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            results = [
                alkajit.lambdify([x], [x * (seed + turn) + shift for shift in range(150)])(values)[-1]
                for turn in range(4)
            ]
            return [result.get(stream) for result in results]

    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(evaluate, range(2, 10)))
    assert_allclose(got, np.add.outer(range(2, 10), range(4))[..., None] * values.get() + 149, 1e-15)


@pytest.fixture(scope="module")
def formulas():
    """Many formulas, some of them odd, and a function that computes them with NumPy."""
    c, shifts = sp.IndexedBase("c"), np.arange(1, MIN_FORMULAS + 1) / 256
    odd = [x, sp.Integer(3), x < y, sp.besseli(2, x), c[2 * n - 3], sp.Sum(c[k] / (x + k), (k, 0, 2))]
    exprs = [*odd, *(sp.sin(x * float(shift)) + y for shift in shifts), x < y]

    def expected(table, a, b, counts):
        a, b, counts = np.broadcast_arrays(a, b, counts)
        series = sum(table[term] / (a + term) for term in range(3))
        first = [a, 0 * a + 3, a < b, scipy.special.iv(2, a), table[2 * counts - 3], series]
        return np.array([*first, *(np.sin(np.multiply.outer(shifts, a)) + b), a < b])

    return [c, x, y, n], exprs, expected


def data(shape):
    rng = np.random.default_rng(0)
    return (
        np.arange(1.0, 31),
        rng.uniform(0.9, 1.1, shape),
        rng.uniform(1, 2, shape[-1]),
        rng.integers(2, 9, shape),
    )


@pytest.mark.usefixtures("interpreted")
def test_a_call_of_many_formulas(device, formulas):
    args, exprs, expected = formulas
    assert_allclose(
        alkajit.lambdify(args, exprs, device=device)(*data((3, 7))), expected(*data((3, 7))), 1e-13
    )


@pytest.mark.usefixtures("interpreted")
def test_reductions_of_many_formulas(device, formulas):
    args, exprs, expected = formulas
    f, place = (
        alkajit.lambdify(args, exprs, device=device),
        alkajit.to_device if device == "cuda" else np.array,
    )
    names = "mean", "argmax"
    for name, (shape, axis) in itertools.product(names, [((1,), 0), ((9001,), 0), ((3, 50), 1), ((5, 3), 0)]):
        got = getattr(f, name)(*map(place, data(shape)), axis=axis)
        got = [one.numpy() if device == "cuda" else one for one in got]
        assert_allclose(got, getattr(np, name)(expected(*data(shape)), axis=axis + 1), 1e-13)


@pytest.mark.usefixtures("interpreted")
def test_a_sum_of_many_complex_formulas(device):
    shifts, values = range(1, MIN_FORMULAS + 1), np.arange(700.0)
    f = alkajit.lambdify([x], [x**2, *(x + shift + sp.I * x * shift for shift in shifts)], device=device)
    expected = [values @ values, *((values + shift + 1j * values * shift).sum() for shift in shifts)]
    assert_array_equal(f.sum(values), expected)


@pytest.mark.gpu
def test_a_graph_keeps_the_tapes_of_many_formulas():
    shifts, values = np.arange(1, MIN_FORMULAS + 1), np.arange(30_000.0)
    f, on_gpu = alkajit.lambdify([x], sp.Array([x + shift for shift in shifts])), alkajit.to_device(values)
    with alkajit.capture() as graph:
        totals = f.sum(on_gpu)
    del f
    gc.collect()
    alkajit.lambdify([x], sp.Array([x * shift for shift in shifts + 1])).sum(on_gpu)
    graph.launch()
    assert_array_equal(totals.numpy(), values.sum() + values.size * shifts)


@pytest.mark.parametrize("kernel", [(map_kernel, "f4", True), (reduce_kernel, "f8", False, "norm", 2)])
def test_the_kernels_assemble_and_fit_the_stack_that_the_driver_reserves(kernel):
    write, dtype, *options = kernel
    ptx = compile_kernel(write(np.dtype(dtype), *options), 75).ptx
    assert not re.search(r"\b(add|sub|mul)\.f(32|64)", ptx)  # which ptxas would be free to fuse
    assert ptxas.resources(ptx, 75).local_bytes <= 1024
