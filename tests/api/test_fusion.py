"""Fused graphs, on the host and on a GPU. The oracle is the same calls, run apart on a copy of the arrays."""

import functools

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import alkajit
from alkajit.codegen.abi import ArrayType, Signature, Spacing
from alkajit.codegen.gpu import elementwise, kernels
from alkajit.ir.routine import Result
from alkajit.optimize.join import Output, join
from alkajit.runtime.cpu.target import CpuTarget
from alkajit.runtime.cuda.target import GpuTarget
from tests.support import x, y
from tests.support.graphs import LONG, TABLE, A, B, C, K, N, add, f, less_a_sum, puts, write
from tests.support.libraries import GPU, assert_holds, each, put, read

each_target = each("numpy", "cupy")
h, z = sp.symbols("h z")


@functools.cache
def compiled(args, expr, math="safe"):
    return alkajit.lambdify(args, expr, math=math)


kick, drift = compiled((x, y, h), y - h * sp.sin(x)), compiled((x, y, h), x + h * y)
times, above = compiled((x, y), x * y), compiled((x, y), x > y)
turn = compiled((x, y), sp.ImmutableMatrix([x * sp.cos(y), x * sp.sin(y), sp.Rational(1, 3)]))
series = compiled((x, TABLE, N), sp.Sum(TABLE[K] * sp.cos(x + K), (K, 0, N - 1)) / 4)


def bits(array):
    """The array's bytes, with one pattern for every NaN."""
    array = read(array).copy()
    parts = array.reshape(-1).view(array.real.dtype)
    if array.dtype.kind in "fc":
        parts[np.isnan(parts)] = np.nan
    return array.dtype, array.shape, parts.tobytes()


def fused_count(library, calls, *arrays):
    """Check that a graph of `calls(*arrays)` leaves the bits of the calls themselves. Count its kernels."""
    ours, theirs = puts(library, *arrays), puts(library, *arrays)
    with alkajit.capture() as graph:
        results = calls(*ours) or ()
    for _ in range(2):
        graph.launch()
        expected = calls(*theirs) or ()
        for number, pair in enumerate(zip([*ours, *results], [*theirs, *expected], strict=True)):
            assert bits(pair[0]) == bits(pair[1]), f"array {number}"
    return graph.kernel_count


def uniform(dtype, *shape):
    return np.random.default_rng(sum(shape)).uniform(0.1, 1, shape).astype(dtype)


def leapfrog(state, steps, size=lambda _: 0.01):
    for step in range(steps):
        kick(state[0], state[1], size(step), out=state[1])
        drift(state[0], state[1], size(step), out=state[0])


# What is fused


@each_target
def test_steps_in_place_are_one_kernel(library, dtype):
    start = uniform(dtype, 2, 1001)
    assert fused_count(library, lambda state: leapfrog(state, 5), start) == 1
    state, (q, p) = put(library, start), start.astype(float)
    with alkajit.capture() as graph:
        leapfrog(state, 5)
    graph.launch()
    for _ in range(5):
        p = p - 0.01 * np.sin(q)
        q = q + 0.01 * p
    assert_allclose(read(state), [q, p], rtol=50 * np.finfo(dtype).eps)
    assert len(graph.nodes) == 10


@each_target
def test_a_chain_keeps_huge_angles_exact(library, dtype):
    state = uniform(dtype, 2, 300)
    state[0, :200] *= 1.3 ** np.arange(200)
    state[:, -3:] = [np.inf, np.nan, 1], [1, 1, 1e20]  # the last is huge only from the second step
    assert fused_count(library, lambda state: leapfrog(state, 5), state) == 1


@each_target
def test_a_chain_of_sines_may_end_in_a_special_function(library):
    def calls(state):
        leapfrog(state, 5)
        return [compiled(x, sp.airyai(-20 * x))(state[0])]

    assert fused_count(library, calls, uniform("f8", 2, 99)) == 1


@pytest.mark.parametrize("last", [sp.cos(x), sp.airyai(x)], ids=str)
def test_a_chain_of_sines_assembles_for_a_gpu(last, assemble):
    programs = [compiled(x, expr).explain(A)._program for expr in [sp.sin(x)] * 4 + [last]]
    joined = join(programs, [{0: 0}, *({0: Output(n, 0)} for n in range(4))], [Output(4, 0)])
    signature = Signature(A.dtype, 1, (ArrayType(A.dtype, Spacing.NEXT),), (Result(),))
    assemble(kernels.compile_kernel(elementwise.map_kernel(joined, signature, 90), 90).ptx, "sm_90")


@each_target
def test_a_product_is_rounded_before_the_next_call_adds_to_it(library, dtype):
    a, b = uniform(dtype, 2, 500)
    ours = puts(library, a, b, -a * b)
    with alkajit.capture() as graph:
        product = times(*ours[:2])
        difference = add(product, ours[2])
    graph.launch()
    assert graph.kernel_count == 1
    assert_holds(product, a * b)
    assert_holds(difference, 0 * a)


@each_target
def test_rows_of_a_result_feed_later_calls_and_a_constant_row_stays_a_value(library, dtype):
    def calls(a, b):
        rows = turn(a, b)[:, 0]
        return rows, compiled((x, y), x**y)(a, rows[2]), drift(rows[0], rows[2], 0.3), add(*rows[:2])

    assert fused_count(library, calls, *(1000 * uniform(dtype, 2, 99))) == 1


@each_target
def test_complex_and_boolean_results_feed_later_calls(library, dtype):
    def calls(a, b, w):
        compiled((x, y), sp.exp(sp.I * x) * y)(a, b, out=w)
        times(w, w, out=w)
        return above(w.real, w.imag), add(w, a)

    a, b = uniform(dtype, 2, 99)
    assert fused_count(library, calls, 3 * a, b, (a + 1j * b).astype(np.result_type(a, 1j))) == 1
    # A boolean array makes a call float64, and a kernel has one precision.
    assert fused_count(library, lambda a, b: [times(above(a, b), b)], a, b) == 1 + (dtype == "float32")


@each_target
def test_loops_over_tables_are_fused(library):
    def calls(a, table):
        series(a, table, 5, out=a)
        series(a, table, 7, out=a)
        less_a_sum(a, table, 3, out=a)

    # On a GPU, the sum that all points share has a kernel of its own.
    assert fused_count(library, calls, A / 50, B / 50) == 1 + (library in GPU)


@each_target
def test_a_long_sum_that_all_points_share_runs_before_the_fused_kernel(library):
    def calls(a, table):
        less_a_sum(add(a, 1.0, out=a), table, table.size, out=a)

    alone = fused_count(library, lambda a, table: [less_a_sum(a, table, table.size)], A, LONG / 7)
    assert fused_count(library, calls, A, LONG / 7) == alone


@each_target
def test_a_result_may_be_an_index_into_a_table(library):
    def calls(a, table):
        return [compiled((N, TABLE), TABLE[N + 1] - TABLE[N])(add(a, -3.0, out=a), table)]

    assert fused_count(library, calls, A, B) == 1


@each_target
def test_each_call_keeps_its_own_work_on_scalars(library, dtype):
    decay = compiled((x, h, N), x * sp.exp(-h) / sp.sqrt(1 + h) + (N + 1) % 3)

    def calls(a):
        for rate, count in [(0.5, 1), (0.5, 1), (1e-300, 2), (0.25, 2**60 + 1), (-0.0, 0)]:
            decay(a, rate, count, out=a)

    # The host leaves the work on an extreme scalar to a kernel of its own.
    assert fused_count(library, calls, uniform(dtype, 99)) == 1 + (library in GPU)


@each_target
def test_work_along_one_axis_of_a_grid_runs_before_the_fused_kernel(library):
    wave = compiled((x, y, z), z * sp.exp(sp.sin(x)) + sp.cos(sp.exp(y)))

    def calls(grid, line):
        for _ in range(2):
            wave(line[:20, None], line[20:], grid, out=grid)

    assert fused_count(library, calls, uniform("f8", 20, 40), A / 99) == (5 if library in GPU else 1)


@each_target
def test_strided_results_are_fused(library):
    def calls(records, grid):
        leapfrog([records[..., 0], records[..., 2]], 2)
        add(records[..., 0], records[..., 1], out=grid[1:-1, -2:0:-1])

    assert fused_count(library, calls, uniform("f8", 9, 37, 3), uniform("f8", 11, 39)) == 1


@each_target
def test_each_call_keeps_its_own_approximations(library, dtype):
    def calls(a, b):
        ratio = compiled((x, y), sp.sin(x) / y, "fast")(a, b)
        whole = compiled((x, y), sp.floor(1000 * x / y), "fast")(ratio, b)
        return ratio, whole, compiled((x, y), sp.exp(x) / y, "strict")(ratio, b)

    assert fused_count(library, calls, *uniform(dtype, 2, 999)) == 1


@each_target
def test_special_functions_keep_their_constant_operands(library):
    def calls(a):
        return [compiled(x, sp.uppergamma(sp.Rational(n, 3), x))(a) for n in (1, 2, 4)]

    assert fused_count(library, calls, A / 20) == 2


@each_target
def test_a_scalar_in_an_array_is_read_at_each_launch(library, dtype):
    decay = compiled((x, h), x * sp.exp(-h) / sp.sqrt(1 + h))
    (a, rate), (b, _) = (puts(library, uniform(dtype, 99), np.zeros((), dtype)) for _ in range(2))
    with alkajit.capture() as graph:
        decay(decay(a, rate, out=a), rate, out=a)
    for value in (0.5, 1e-40, 0.25):
        write(rate, np.array(value, dtype))
        graph.launch()
        assert bits(a) == bits(decay(decay(b, rate, out=b), rate, out=b))
    assert graph.kernel_count == 1


def test_a_scalar_that_was_extreme_at_the_first_launch_leaves_no_trace():
    a, rate, shift = uniform("f4", 99), np.array(1e37, "f4"), compiled((x, h), sp.log(x) + h**3)
    with alkajit.capture() as graph:
        result = shift(add(a, 1.0), rate)
    graph.launch()
    rate[...] = 0.5
    graph.launch()
    assert bits(result) == bits(shift(add(a, 1.0), rate))


def test_a_numpy_array_may_change_between_launches():
    a, total = A.copy(), np.zeros(())
    with alkajit.capture() as graph:
        f.sum(add(a, 1.0, out=a), 0.0, out=total)
    graph.launch()
    a.resize(10**5, refcheck=False)
    graph.launch()
    assert_holds(a, np.concatenate([A + 2, np.ones(a.size - A.size)]))
    assert total == 2 * a.sum()
    a.flags.writeable = False
    with pytest.raises(alkajit.ArgumentValueError, match="read-only"):
        graph.launch()


def test_the_calls_before_a_wrong_index_have_run():
    a, count = A.copy(), np.array(61.0)
    with alkajit.capture() as graph:
        add(a, 1.0, out=a)
        less_a_sum(a, B, count, out=a)
    with pytest.raises(alkajit.TableIndexError):
        graph.launch()
    count[...] = 2
    graph.launch()
    assert_holds(a, A + 2 - B[:2].sum())


def test_a_tensor_on_the_host_may_be_given_other_data():
    a = put("torch", A)
    with alkajit.capture() as graph:
        result = f(add(a, 1.0), 1.0)
    for values in (A, B, C):
        a.data = put("torch", values)
        for _ in range(2):
            graph.launch()
            assert_holds(result, 2 * values + 1)
    assert graph.kernel_count == 1


def test_host_arrays_that_are_converted_are_read_at_each_launch():
    half, row = np.float16(A), [1.0, np.array(2.0)]
    with alkajit.capture() as graph:
        first, second = f(add(half, B), 1.0), f(add(row, B[:2]), 1.0)
    graph.launch()
    half[:], row[1][...] = C, 5
    graph.launch()
    assert_holds(first, 2 * (C + B) - 1)
    assert_holds(second, 2 * (B[:2] + np.array([1, 5])) - 1)


# Closing reductions


def assert_closes_the_group(library, reduce, state):
    def calls(state):
        leapfrog(state, 1)
        return [reduce(state)]

    arrays = put(library, state)
    with alkajit.capture() as alone:
        reduce(arrays)
    assert fused_count(library, calls, state) == alone.kernel_count


@each_target
@pytest.mark.parametrize("name", ["sum", "prod", "norm", "argmax", "any"])
def test_each_kind_of_reduction_closes_a_group(library, name):
    assert_closes_the_group(library, lambda state: getattr(f, name)(*state), uniform("f4", 2, 1001))


@each_target
@pytest.mark.parametrize("is_costly", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300_001,), 0), ((37, 301), 1), ((301, 37), 0), ((1001, 3), 1), ((1001, 1), 1), ((5, 7, 9), (0, 2))],
    ids=str,
)
def test_a_closing_reduction_adds_in_its_own_order(library, shape, axis, is_costly):
    term = compiled((x, y), sp.exp(x) * sp.sin(1000 * y)) if is_costly else f
    assert_closes_the_group(library, lambda state: term.sum(*state, axis=axis), uniform("f4", 2, *shape))


@each_target
def test_a_closing_reduction_may_have_many_outputs(library):
    moments = compiled((x, y), sp.ImmutableMatrix([x * y + n for n in [*range(20), 0]]))
    assert_closes_the_group(library, lambda state: moments.sum(*state, axis=1), uniform("f8", 2, 3, 201))


@each_target
def test_a_closing_reduction_stores_complex_boolean_and_strided_results(library):
    def calls(records, w):
        times(w, records[:, 0], out=w)
        add(w.real, records[:, 1], out=records[:, 2])
        return above(records[:, 2], 1.0), times.sum(w, records[:, 2])

    assert fused_count(library, calls, uniform("f8", 99, 3), uniform("f8", 99) * (1 + 2j)) == 1


@each_target
def test_a_reduction_stays_apart_if_the_other_arrays_would_change_its_order(library):
    def calls(grid, inside):
        return [f.sum(times(grid[1:-1, 1:-1], 1000.1, out=inside), 1.0)]

    assert fused_count(library, calls, uniform("f4", 12, 39), uniform("f4", 10, 37)) == 2


@each_target
def test_a_reduction_stays_apart_from_a_loop_that_it_would_leave_to_few_threads(library):
    def calls(a, table):
        return [f.sum(series(a, table, 5, out=a), 1.0)]

    assert fused_count(library, calls, A / 50, B / 50) == 2


# What stays apart

APART = {
    "a shifted read": lambda a, b: [add(a[0], 1.0, out=b[0]), add(b.ravel()[1:9], 1.0)],
    "a shifted write": lambda a, b: [add(b[0], 1.0), add(a[0], 1.0, out=b.ravel()[1:9])],
    "two shifted writes": lambda a, b: [add(a[0], 1.0, out=b[0]), add(a[1], 1.0, out=b.ravel()[1:9])],
    "a reversed read": lambda a, b: [add(a, 1.0, out=b), add(b[::-1], 1.0)],
    "a transposed read": lambda a, b: [add(a, 1.0, out=b), add(b.T, 1.0)],
    "a broadcast result": lambda a, b: [add(a, 1.0, out=b), add(a, b[0])],
    "a broadcast input": lambda a, b: [add(a, b[0]), add(a, 1.0, out=b)],
    "one element of a result": lambda a, b: [add(a, 1.0, out=b), add(a, b[1, 1, ...])],
    "a written table": lambda a, b: [add(a[0], 1.0, out=b[0]), series(a[1], b[0], 8)],
    "a table that is then written": lambda a, b: [series(a[1], b[0], 8), add(a[0], 1.0, out=b[0])],
    "another dtype": lambda a, b: [add(a, 1.0, out=b), add(a, b.view(np.int64))],
    "another shape": lambda a, b: [add(a, 1.0), add(b[0], 1.0)],
    "another order in memory": lambda a, b: [add(a, 1.0, out=a), add(b.T, 1.0, out=b.T)],
    "a reduction into an input": lambda a, b: [add(a, 1.0, out=b), f.sum(b, 1.0, axis=1, out=a[0])],
}


@each_target
@pytest.mark.parametrize("name", APART)
def test_calls_stay_apart(library, name):
    assert fused_count(library, APART[name], *uniform("f8", 2, 8, 8)) == 2


@each("cupy", "torch-gpu")
def test_another_librarys_operation_parts_the_calls_around_it(library):
    def calls(state):
        leapfrog(state, 2)
        state *= 2
        leapfrog(state, 2)

    calls(put(library, uniform("f8", 2, 99)))  # so that the library has loaded its kernel
    assert fused_count(library, calls, uniform("f8", 2, 99)) == 3


@pytest.mark.gpu
def test_a_copy_parts_the_calls_around_it():
    def calls(state, saved):
        leapfrog(state, 2)
        saved[:] = state
        leapfrog(state, 2)

    assert fused_count("alkajit", calls, *uniform("f8", 2, 2, 99)) == 3


# Long chains, updates and clones


@pytest.fixture
def compiles(monkeypatch):
    """The digests of the elementwise programs that either target is asked to compile."""
    digests = []
    for target in (CpuTarget, GpuTarget):

        def compile(self, hashed, signature, original=target.compile):
            digests.append(hashed.digest)
            return original(self, hashed, signature)

        monkeypatch.setattr(target, "compile", compile)
    return digests


@each_target
def test_a_long_chain_is_cut_into_groups_that_share_their_kernel(library, compiles):
    def calls(state):
        for step in range(300):
            leapfrog(state, 1, lambda _, step=step: 1 / (100 + step))
            add(state[1], 1e-3, out=state[1])

    calls(put(library, uniform("f8", 2, 50)))
    compiles.clear()
    assert 2 <= fused_count(library, calls, uniform("f8", 2, 50)) <= 20
    assert len(set(compiles)) <= 2 + 3 * (library in GPU)  # which binds each call again, to record it


@each_target
def test_many_arrays_are_shared_among_several_kernels(library):
    def calls(rows):
        for number in range(1, 80):
            add(rows[number - 1], rows[number], out=rows[number])

    assert fused_count(library, calls, uniform("f8", 80, 9)) == 3


@each_target
def test_updates_make_and_remove_an_overlap_and_compile_nothing_for_scalars(library, compiles):
    (a, b, c), expected = puts(library, A, B, C), B.copy()
    with alkajit.capture() as graph:
        add(a[1:], 1.0, out=b[1:])
        f(b[1:], 1.0, out=c[1:])
        add(c[1:], 1.0, out=c[1:])
    expected[1:] = A[1:] + 1
    clone = graph.clone()
    for part, count in [(np.s_[:-1], 2), (np.s_[1:], 1), (np.s_[:-1], 2), (np.s_[1:], 1)]:
        graph.update(1, b[part], 3.0)
        assert (graph.kernel_count, clone.kernel_count) == (count, 1)
        graph.launch()
        assert_holds(c[1:], 2 * expected[part] - 2)
        clone.launch()
        assert_holds(c[1:], 2 * expected[1:])
    compiles.clear()
    for number in (1.0, 2.0):
        graph.update(2, c[1:], number)
        graph.launch()
        assert_holds(c[1:], 2 * expected[1:] - 3 + number)
    assert not compiles


# Random sequences


class Arrays:
    """Views of one shape into a few buffers, of which many overlap. Equal seeds give equal values."""

    def __init__(self, library, dtype, shape):
        rows, columns = shape
        self.buffers = real, pairs, flags, table = puts(
            library,
            uniform(dtype, 6 * rows * columns),
            (uniform(dtype, *shape) * (1 + 2j)).astype(np.result_type(dtype, np.complex64)),
            np.zeros(shape, bool),
            uniform(dtype, 9),
        )
        self.blocks, self.records = real.reshape(6, *shape), real[3 * rows * columns :].reshape(*shape, 3)
        self.pairs, self.flags, self.tables = pairs, flags, [table, table, table, real[:9]]
        shifted, transposed = real[1 : 1 + rows * columns], real[: rows * columns].reshape(columns, rows).T
        odd = [shifted.reshape(shape), transposed, self.blocks[1, ::-1], self.records[..., 1], pairs.imag]
        self.outs = [*self.blocks] * 4 + odd
        self.values = [*self.outs, self.blocks[0, 0], self.blocks[5, :, :1], table[2, ...], pairs.real]


def random_call(rng, kind):
    """Choose a call of this kind: a function, and a function from `Arrays` to its values and `out`."""
    first, second, out, table = map(int, rng.integers(0, [29, 33, 29, 4]))
    size, axis = float(rng.choice([0.5, -0.25, 0.0])), [None, 0, 1][first % 3]

    def arguments(of):
        a, b = of.outs[first], of.values[second]
        return {
            "kick": ((a, b, size), of.outs[out]),
            "drift": ((a, b, size), a),
            "smaller": ((a[:2], size, size), of.outs[out][:2]),
            "turn": ((a, b), (of.blocks[3:] if out % 2 else of.records.transpose(2, 0, 1))[:, None]),
            "series": ((a, of.tables[table], 3 + table), of.outs[out]),
            "complex": ((of.pairs, b), of.pairs),
            "compare": ((a, b), of.flags),
            "reduce": ((a, b, size), None),
        }[kind]

    functions = {"kick": kick, "turn": turn, "series": series, "complex": times, "compare": above}
    return functools.partial(drift.sum, axis=axis) if kind == "reduce" else functions.get(
        kind, drift
    ), arguments


@each_target
@pytest.mark.parametrize("seed", range(4))
def test_random_sequences_with_updates_and_clones_match_separate_calls(library, seed, rounds):
    kinds = ["kick", "drift"] * 3 + ["smaller", "turn", "series", "complex", "compare", "reduce"]
    for round in range(rounds):
        rng = np.random.default_rng([seed, round])
        shape, dtype = [(3, 7), (5, 67)][seed // 2], ["float64", "float32"][seed % 2]
        ours, theirs = (Arrays(library, dtype, shape) for _ in range(2))
        chosen = list(rng.choice(kinds, 10))
        calls = [random_call(rng, kind) for kind in chosen]

        def run(calls, arrays):
            arguments = ((call, *arguments(arrays)) for call, arguments in calls)
            return [call(*values, out=out) for call, values, out in arguments]

        with alkajit.capture() as graph:
            results = run(calls, ours)
        graphs = [(graph, calls)]
        for step in range(4):
            graph, calls = graphs[rng.integers(len(graphs))]
            if step == 1:
                graphs.append((graph.clone(), calls.copy()))
            if step and chosen[number := int(rng.integers(len(calls)))] != "reduce":
                calls[number] = random_call(rng, chosen[number])
                values, out = calls[number][1](ours)
                graph.update(number, *values, out=out)
            graph.launch()
            reduced = [
                pair
                for *pair, kind in zip(results, run(calls, theirs), chosen, strict=True)
                if kind == "reduce"
            ]
            for mine, expected in [*zip(ours.buffers, theirs.buffers, strict=True), *reduced]:
                assert bits(mine) == bits(expected), (round, step, chosen)
