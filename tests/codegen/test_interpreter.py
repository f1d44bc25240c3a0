"""The CPU's interpreter. Every other test compares it with the compiled kernel too, in `support/tiers.py`."""

import ctypes
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import alkajit
from alkajit.codegen.abi import ArgumentPacker, ArrayType, Signature, Spacing
from alkajit.codegen.cpu.elementwise import scalar_signature
from alkajit.codegen.interpreter.build import build_tape
from alkajit.codegen.interpreter.nodes import TapeTraits
from alkajit.codegen.interpreter.opcodes import NUMBERS_WITHOUT_LIBDEVICE
from alkajit.codegen.results import element_dtype
from alkajit.ir import Builder, Constant, Kind, Node, Op, Program, Term
from alkajit.ir.routine import Element, Result
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.cpu import interpreter
from alkajit.runtime.cpu.target import CpuTarget, cpu_target
from alkajit.runtime.native import jit
from alkajit.special import INLINED
from alkajit.support.immortal import keep_forever
from tests.support import x, y
from tests.support.programs import new_loop, run, traced
from tests.support.tiers import same_bits

pytestmark = pytest.mark.compiled_only

ELEMENTS = {Kind.REAL: Element.REAL, Kind.DOUBLE: Element.DOUBLE, Kind.BOOL: Element.BOOL}
HANDLED = [op for op in NUMBERS_WITHOUT_LIBDEVICE if isinstance(op, Op)]
k, n = sp.symbols("k n", integer=True)


@pytest.fixture
def interpreted(monkeypatch):
    """Put the interpreter in the place of every compiled kernel."""
    monkeypatch.setattr(CpuTarget, "compile", CpuTarget.interpret)
    monkeypatch.setattr(CpuTarget, "compile_scalar", CpuTarget.interpret_scalar)


def edge_values(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        1e-9,
        0.5,
        1,
        np.pi / 2,
        2.5,
        3,
        88.8,
        710,
        1e15,
        info.max,
        np.inf,
    ]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def flat_signature(program, dtype, columns):
    operands = tuple(ArrayType(column.dtype, Spacing.NEXT) for column in columns)
    results = tuple(Result(ELEMENTS[program.nodes[at].kind]) for at in program.outputs)
    return Signature(np.dtype(dtype), 1, operands, results, double_operands=tuple(program.double_inputs))


def launch(kernel, signature, values, count):
    results = [np.empty(count, element_dtype(result, signature.dtype)) for result in signature.results]
    words = [value.ctypes.data if np.ndim(value) else value for value in (*values, *results)]
    arrays = len(signature.arrays)
    kernel(ArgumentPacker(signature, [count], [[0]] * arrays, [()] * arrays), range(len(words)), count)(
        words, 0
    )
    return results


def assert_same_bits(program, got, expected):
    differing = [not same_bits(*pair).all() for pair in zip(got, expected, strict=True)]
    assert [str(program.nodes[at]) for at in itertools.compress(program.outputs, differing)] == []


def every_operation(real):
    """A program, left as it is, with an output for each operation that has a handler."""
    nodes = []

    def add(op, *args, value=None, kind=None):
        nodes.append(Node(op, args, value, kind or (real if op.spec.result is Kind.REAL else op.spec.result)))
        return len(nodes) - 1

    def constant(number, kind=real):
        return add(Op.CONST, value=number if isinstance(number, Constant) else Constant.of(number), kind=kind)

    reals = [add(Op.INPUT, value=number) for number in range(3)]
    conditions = [add(Op.LT, reals[0], reals[1]), add(Op.LT, reals[1], reals[2])]
    sizes = [
        add(Op.SELECT, add(Op.LT, size, constant(1e9)), size, constant(7))
        for size in (add(Op.ABS, at) for at in reals[:2])
    ]
    integers = [add(Op.INT_ADD, add(Op.TO_INT, size), constant(1, Kind.INT)) for size in sizes]
    indices = [add(Op.TO_INDEX, at) for at in reals[:2]]
    operands = {Kind.REAL: reals, Kind.BOOL: conditions, Kind.INT: integers, Kind.INDEX: indices}
    outputs = [
        add(Op.POW, reals[0], constant(Constant.ratio(1, 3))),
        add(Op.SIN, reals[1]),
        add(Op.COS, reals[2]),
    ]
    for op in HANDLED:
        if op is Op.CONVERT:
            other = add(op, reals[0], kind=Kind.DOUBLE if real is Kind.REAL else Kind.REAL)
            outputs.append(add(op, other))
            continue
        args = [operands[kind][place] for place, kind in enumerate(op.spec.operands)]
        result = add(op, *(sizes[:1] if op is Op.TO_INT else args))
        as_real = {Kind.INT: Op.TO_REAL, Kind.INDEX: Op.FROM_INDEX}.get(op.spec.result)
        outputs.append(add(as_real, result) if as_real else result)
    return Program((), (), 3, frozenset()).with_nodes(nodes, outputs)


def test_every_operation_has_a_handler_or_a_lowering():
    structural = "INPUT CONST COUNTING_LIMIT CONSTANTS COUNTER CARRIED LOOP RESULT LOOKUP FROM_INDEX"
    removed = {Op.CUSTOM_DERIVATIVE, Op.NARROW, Op.OPAQUE, Op.PLACEHOLDER, Op.SCALARS, *INLINED}
    left = {op.name for op in Op if op not in (*HANDLED, *removed) and not op.spec.expansion}
    assert left == set(structural.split())


@pytest.mark.parametrize(("dtype", "real"), [("f8", Kind.REAL), ("f4", Kind.REAL), ("f4", Kind.DOUBLE)])
def test_every_operation_has_the_compiled_bits_at_edge_values(dtype, real):
    program, edges = every_operation(real), edge_values("f8" if real is Kind.DOUBLE else dtype)
    columns = [grid.ravel() for grid in np.meshgrid(edges, edges, edges)]
    hashed, signature = HashedProgram(program), flat_signature(program, dtype, columns)
    kernels = cpu_target().interpret(hashed, signature), cpu_target().compile(hashed, signature)
    assert_same_bits(program, *(launch(kernel, signature, columns, columns[0].size) for kernel in kernels))


def test_every_operation_on_scalars_has_the_compiled_bits():
    program, edges = every_operation(Kind.REAL), edge_values("f8").tolist()
    chosen = [
        Node(Op.SELECT, (at, *program.positions(Op.INPUT)[:2]))
        for at in program.outputs
        if program.nodes[at].kind is Kind.BOOL
    ]
    outputs = [at for at in program.outputs if program.nodes[at].kind is Kind.REAL]
    program = program.with_nodes(
        [*program.nodes, *chosen], [*outputs, *range(len(program.nodes), len(program.nodes) + len(chosen))]
    )
    hashed, signature = HashedProgram(program), scalar_signature(program)
    kernels = cpu_target().interpret_scalar(hashed), cpu_target().compile_scalar(hashed)
    results = np.empty((2, len(edges) ** 2, len(program.outputs)))
    for kernel, rows in zip(kernels, results, strict=True):
        call = kernel(ArgumentPacker(signature, [1], [], []), range(signature.call_slots), 1)
        for (a, b), row in zip(itertools.product(edges, edges), rows, strict=True):
            call([a, b, 2.5, *range(row.ctypes.data, row.ctypes.data + row.nbytes, 8)], 0)
    assert_same_bits(program, *results.transpose(0, 2, 1))


def random_program(seed):
    """Arithmetic, selects, special functions and nested loops, with trip counts that may vary by point."""
    rng, builder = random.Random(seed), Builder()

    def grow(terms, depth):
        terms = list(terms)
        for _ in range(8):
            a, b, c = rng.choices(terms, k=3)
            match rng.randrange(7 if depth < 2 else 6):
                case 0 | 1:
                    terms.append(a * b - c / 3)
                case 2 | 3:
                    terms.append(a.apply(rng.choice([Op.SIN, Op.COS, Op.TANH, Op.SINPI, Op.BESSEL_J0])))
                case 4 | 5:
                    terms.append((a < b).apply(Op.SELECT, c.apply(Op.ATAN), terms[-1]))
                case _:
                    loop = new_loop(a)
                    slots = [loop.carry(start) for start in (a, b, 1)]
                    inside = grow([*terms[-3:], *slots, loop.counter.apply(Op.TO_REAL)], depth + 1)
                    count = (abs(c) < 5).apply(Op.SELECT, abs(c), c.lift(2)).apply(Op.FLOOR).apply(Op.TO_INT)
                    following = [inside[-1], slots[0], slots[2] * 2]
                    terms += loop.finish(
                        rng.choice([3, count]), following, rng.choice([None, inside[-2] < 0.5])
                    )
        return terms

    inputs = [Term(builder, builder.input(number)) for number in range(3)]
    return builder.finish([term.position for term in (*inputs, *grow(inputs, 0)[-5:])], 3)


def test_random_programs_have_the_compiled_bits(dtype, request):
    for seed in range(8 * request.config.getoption("--rounds")):
        program, rng = random_program(seed), np.random.default_rng(seed)
        # Sorted values leave whole vectors out of a branch.
        count = int(rng.integers(1, 900))
        values = [np.linspace(-4, 4, count).astype(dtype), rng.normal(size=count).astype(dtype), 1.25]
        signature = flat_signature(program, dtype, values[:2])
        hashed, signature = (
            HashedProgram(program),
            signature._replace(operands=(*signature.operands, None)),
        )
        kernels = cpu_target().interpret(hashed, signature), cpu_target().compile(hashed, signature)
        assert_same_bits(program, *(launch(kernel, signature, values, count) for kernel in kernels))


def random_view(rng, shape, dtype):
    """An array of this shape with its axes in any order, each with any step."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, -1, 2, 5], len(shape))
    whole = rng.integers(0, 100, [shape[axis] * abs(steps[axis]) for axis in order]).astype(dtype)
    return whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


@pytest.mark.usefixtures("interpreted")
def test_random_layouts_and_dtypes(dtype):
    rng, outputs = np.random.default_rng(0), [x / 2 + y, x < y, x + sp.I * y / 2, sp.Matrix([[x, 0], [y, 3]])]
    functions = [alkajit.lambdify([x, y], output, dtype=dtype, device="cpu") for output in outputs]
    for code in 2 * "dfqihbQIHB?":
        shape = tuple(rng.permutation([rng.integers(1, 600), *rng.integers(1, 5, rng.integers(3))]))
        a, b = (
            random_view(rng, shape, code),
            random_view(rng, [rng.choice([1, size]) for size in shape], dtype),
        )
        p, q = np.broadcast_arrays(a.astype(dtype), b)
        expected = [p / 2 + q, p < q, p + 0.5j * q, np.array([[p, 0 * p], [q, 0 * p + 3]])]
        for f, one in zip(functions, expected, strict=True):
            assert_array_equal(f(a, b), one)
            assert_array_equal(f(a, b, out=random_view(rng, one.shape, one.dtype)), one)


@pytest.mark.usefixtures("interpreted")
def test_results_may_replace_the_inputs():
    a, b = np.arange(1000.0), np.ones(1000)
    alkajit.lambdify([x, y], [2 * x, y + 1], device="cpu")(a, b, out=[b, a])
    assert_array_equal([b, a], [2 * np.arange(1000), np.full(1000, 2)])


@pytest.mark.usefixtures("interpreted")
def test_series_tables_and_special_functions(dtype):
    c, a, counts = sp.IndexedBase("c"), np.linspace(0.1, 9, 700).astype(dtype), np.arange(700) % 23
    table, tolerance = np.arange(1, 31).astype(dtype), 300 * np.finfo(dtype).eps
    outputs = [sp.Sum(c[k] / (x + k), (k, 0, n)), c[2 * n - 3], sp.besseli(2, x) + sp.gamma(x)]
    total, entry, special = alkajit.lambdify([c, x, n], outputs, dtype=dtype, device="cpu")(table, a, counts)
    terms = table[:23, None] / (a.astype("f8") + np.arange(23)[:, None])
    assert_allclose(total, terms.sum(0, where=np.arange(23)[:, None] <= counts), tolerance)
    assert_array_equal(entry, np.where((counts > 1) & (counts < 17), 2 * counts - 2, np.nan))
    assert_allclose(
        special, scipy.special.iv(2, a.astype("f8")) + scipy.special.gamma(a.astype("f8")), tolerance
    )


@pytest.mark.usefixtures("interpreted")
def test_neither_an_untaken_branch_nor_an_idle_lane_runs_its_loop():
    def count_if_small(a):
        loop = new_loop(a)
        (total,) = loop.finish((1e15 * a * a + 3).apply(Op.TO_INT), [loop.carry(0) + 2])
        return [(a < 0.5).apply(Op.SELECT, total, a)]

    values = np.where(np.arange(301) % 50, 1.0, 0.0)
    assert_array_equal(run(traced(count_if_small), values)[0], np.where(values, 1, 6))


def sum_with_all_terms_live(count):
    builder = Builder()
    a = Term(builder, builder.input(0))
    terms = [a + number for number in range(1, count + 1)]
    return Program((), (), 1, frozenset()).with_nodes(builder.nodes, [sum(reversed(terms), a).position])


def test_thousands_of_live_values():
    program, values = sum_with_all_terms_live(20_000), [np.arange(333.0)]
    signature = flat_signature(program, "f8", values)
    assert build_tape(program, signature, TapeTraits()).registers == 20_001
    (got,) = launch(cpu_target().interpret(HashedProgram(program), signature), signature, values, 333)
    assert_array_equal(got, 20_001 * (values[0] + 10_000))


def test_independent_outputs_share_their_registers():
    a = Term(builder := Builder(), builder.input(0))
    program = builder.finish([(a * number + 0.5).position for number in range(2, 500)], 1)
    tape = build_tape(program, flat_signature(program, "f8", [np.ones(1)]), TapeTraits())
    assert (tape.registers, tape.uniform_registers) == (2, 2)


def test_threads_take_turns_where_malloc_fails(monkeypatch):
    failing, found = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(lambda _: None), jit.math_function
    keep_forever(failing)
    monkeypatch.setattr(jit, "math_function", lambda name: failing if name == "malloc" else found(name))
    monkeypatch.setattr(interpreter, "_modules", {})
    program, columns = sum_with_all_terms_live(100), np.arange(40_000.0).reshape(4, -1)
    signature = flat_signature(program, "f8", columns[:1])
    kernel = cpu_target().interpret(HashedProgram(program), signature)
    kernel.seconds_per_point = 0  # so that each call stays on its own thread
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda column: launch(kernel, signature, [column], column.size)[0], columns))
    assert_array_equal(got, 101 * (columns + 50))
