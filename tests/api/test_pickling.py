"""Pickles of compiled functions: what survives, what they hold, and that old ones still open."""

import copy
import inspect
import io
import math
import multiprocessing
import pickle
import pickletools
from collections import namedtuple

import joblib
import mpmath
import numpy as np
import pytest
import sympy as sp
from sympy.codegen.cfunctions import log1p
from sympy.codegen.matrix_nodes import MatrixSolve
from sympy.combinatorics import Permutation
from sympy.matrices.expressions import CompanionMatrix, PermutationMatrix
from sympy.matrices.expressions.fourier import DFT
from sympy.physics.units import meter
from sympy.utilities.lambdify import implemented_function
from sympy.vector import CoordSys3D

import alkajit
from tests.support import ROOT, run_python, x, y
from tests.support.expressions import add, iterate, mul

Pair = namedtuple("Pair", "first second")
k, n = sp.symbols("k n", integer=True)
t, dummy, positive_x = sp.Symbol("t"), sp.Dummy("x"), sp.Symbol("x", positive=True)
q, F = sp.Function("q", real=True), sp.Function("F")
A, b = sp.MatrixSymbol("A", 2, 2), sp.MatrixSymbol("b", 2, 1)
c, i = sp.IndexedBase("c", shape=(n,), positive=True), sp.Idx("i", n)
space = CoordSys3D("space")


class Double(sp.Function):
    _imp_ = sp.Lambda(t, 2 * t)


def reloaded(function):
    return pickle.loads(pickle.dumps(function))


def routines(function):
    formula = function._function.formula
    return formula.lower(), formula.lower(range(len(formula.arguments.names)))


def _uncached(kind, *args):
    return sp.Basic.__new__(kind, *args)


def _twice(value):
    return implemented_function("twice", sp.Lambda(t, value * t))


CASES = {
    "unevaluated": (
        [x, y],
        [add(y, x, x, 1, 2), mul(y, 2, x, 3), sp.sin(-x, evaluate=False), sp.Pow(x, 1, evaluate=False)],
    ),
    "numbers": (x, [sp.Float("0.1", 80) * x, sp.Float(0), 7**6000 * x, sp.Rational(1, 3**999), -sp.oo, 1j]),
    "constants": (x, [sp.zeta(3), sp.CRootOf(t**5 + t + 3, 0), sp.AlgebraicNumber(sp.sqrt(2), [1, 2]), sp.E]),
    "logic": (
        [x, y],
        [sp.Piecewise((x, (y > 1) & (x > 0) | sp.Eq(x, y)), (sp.Max(y, x, 1), True)), sp.Xor(x > 0, y > 0)],
    ),
    "sets": (
        [x, y],
        [sp.Contains(x, sp.Range(1, 9, 2)), sp.Contains(x, sp.Interval.open(7, 9) | sp.FiniteSet(y))],
    ),
    "loops": ([x, c, n], [sp.Sum(sp.sqrt(c[i] ** 3) * x**i, (i, 0, n - 1)), sp.Product(x + k, (k, 1, 50))]),
    "calls as arguments": ([q(t), q(t).diff(t), c[0]], q(t) * q(t).diff(t) + c[0]),
    "twins": ([x, positive_x, dummy, sp.Dummy("x")], [x - dummy, sp.sqrt(positive_x) ** 3 / positive_x**0.3]),
    "names": (["x", ("y", "c")], x * y * c[1]),
    "groups": ([sp.Matrix([[x, y], [t, k]]), [(n,)]], x * y + t * k * n),
    "deferred vector": (sp.DeferredVector("v"), sp.DeferredVector("v")[2]),
    "coordinates and units": ([space.x, space.y, meter], space.x / space.y * meter),
    "matrix expressions": (
        [A, b],
        [A.I * b, sp.Trace(A**3), A.applyfunc(sp.sin), sp.BlockMatrix([[A, b]]), MatrixSolve(A, b)],
    ),
    "special matrices": (
        [A, y],
        [PermutationMatrix(Permutation(1, 0)) * A, CompanionMatrix(sp.Poly(x**2 + y * x + 1, x))],
    ),
    "explicit": (
        [x, k],
        [
            sp.SparseMatrix(3, 2, {(2, 1): x}),
            sp.Array([[[x, 2]]]),
            sp.Array(x),
            sp.Indexed(sp.Array([x, 2]), k),
        ],
    ),
    "empty": (x, [[], {}, sp.Array([], (0, 3)), sp.zeros(0, 2)]),
    "wrappers": ([x, y], [sp.Poly((x + y + 0.5) ** 2, x), sp.Subs(x * t, t, y), sp.UnevaluatedExpr(x) * y]),
    "implemented": (x, _twice(2)(x) + _twice(3)(x) + Double(x)),
    "modules": ([x, y], sp.pi * F(x, y) + F(x, y, 2), {"pi": 3.0, "F": sp.Max, "Max": sp.Min}),
    "defined, but only in lowering": (x, x * DFT(3), {"exp": sp.Lambda(t, t)}),
    "copies of a loop": (
        [x, n],
        [_uncached(F, x), _uncached(F, x)],
        {"F": sp.Lambda(t, sp.Sum(t**k, (k, 0, n)))},
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_loaded_function_is_the_same_program_and_the_same_pickle(case):
    f = alkajit.lambdify(*case)
    stored = pickle.dumps(f)
    g = pickle.loads(stored)
    assert routines(g) == routines(f)
    assert (inspect.signature(g), repr(g), g.__doc__) == (inspect.signature(f), repr(f), f.__doc__)
    assert pickle.dumps(g) == pickle.dumps(f) == stored


def test_format_1_still_opens(device):
    """The file is never written again: it stands for what users have stored."""
    stored = pickle.loads((ROOT / "tests" / "data" / "format_1.pickle").read_bytes())
    u, v = 0.75, 2.5
    scalars = stored["scalars"](u, v)
    assert scalars.keys() == {"arithmetic", "constants", "conditions", "wrappers", x}
    assert scalars["arithmetic"] == pytest.approx([v + 2 * u, math.sin(u) / v**3, math.log1p(u) + 0.1, u / 3])
    constants = [math.pi * math.e, float(mpmath.zeta(3)), math.inf, 2 ** (1 / 5), math.sqrt(2) + 2]
    assert scalars["constants"] == pytest.approx(tuple(constants))
    assert scalars["conditions"] == [v, u, True, False, True, False]
    assert scalars["wrappers"] == pytest.approx([(u + v) ** 2, u * v, u * v])
    assert scalars[x] == u

    arguments = stored["arguments"]
    assert str(inspect.signature(arguments)) == "(arg_0, arg_1, arg_2, arg_3, z, v, arg_6)"
    assert arguments(1, 2, 3, (4, 5), v=[0, 6], z=7, arg_6=[[8, 9]]) == list(range(1, 10))
    assert stored["loops"](u, [3, 2, 1], 3) == pytest.approx([3 + 2 * u + u**2, (u + 1) * (u + 2) * (u + 3)])

    m, w = np.array([[1.0, 2], [3, 5]]), np.array([[7.0], [11]])
    solved = np.linalg.solve(m, w)
    expected = [solved, solved, np.trace(m @ m), np.sin(m), np.hstack([m, w]), m[::-1], np.diag([2, 3]) @ m.T]
    for got, value in zip(stored["matrices"](m, w), expected, strict=True):
        np.testing.assert_allclose(got, value, 1e-13)
    assert [part.tolist() for part in stored["explicit"](u, 1)] == [[[0, u], [0, 0]], [[[u, 2]]], 2]
    assert stored["definitions"](u) == pytest.approx(2 * (u + 1) + 3 * (u + 1) + (u + 1) ** 2)

    options = stored["options"]
    assert (options.__name__, options.__doc__) == ("root", "The principal root.")
    assert (options(-4), options(-4).dtype) == (2j, np.complex64)
    kernel = stored["kernel"]
    assert repr(kernel) == "<alkajit.CudaCompiledFn(x, y) for sm_75, float32>"
    if device == "cuda":
        assert kernel.call_batch([[u], [v]]).tolist() == [u * v + 1]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_names_one_function_and_does_not_change_with_use(protocol):
    names = []

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.append((module, name))
            return super().find_class(module, name)

    f = alkajit.lambdify([q(t), c], {q(t): sp.Matrix([0.5 * sp.sqrt(q(t)) + c[0]])}, dtype=np.float64)
    stored = pickle.dumps(f, protocol)
    assert Recorder(io.BytesIO(stored)).load()(4, [1])[q(t)].tolist() == [[2]]
    assert names == [("alkajit._stored", "load")]
    f(4, [1]), f(np.ones(3, complex), [1])
    sp.core.cache.clear_cache()
    assert pickle.dumps(f, protocol) == stored


def test_options_and_labels_survive(device):
    f = alkajit.lambdify([x, y], x**3 + y, device=device, dtype="float32", math="strict", effort=0)
    f.__name__ = "cubic"
    g = reloaded(f)
    assert (g(y=1, x=2), g(2, 1).dtype, g.__name__) == (9, np.float32, "cubic")
    assert g._function.options == (device, "float32", "strict", 0)
    assert "x**3 + y" in g.__doc__
    assert copy.copy(g) is copy.deepcopy(g) is g


def test_a_flat_kernel_comes_back_with_the_same_ptx():
    kernel = alkajit.compile_cuda([x * y + 1, x], [x, y], arch="sm_80", dtype="float32", math="strict")
    assert reloaded(kernel).ptx == kernel.ptx


def test_containers_and_their_keys_survive():
    keys = [dummy, q(t), (x, 1), sp.ImmutableSparseMatrix([x]), None]
    f = reloaded(alkajit.lambdify(x, Pair({key: x + n for n, key in enumerate(keys)}, [(x,)])))
    assert type(f(1)) is Pair
    assert f(1) == ({key: 1 + n for n, key in enumerate(keys)}, [(1,)])


def test_later_changes_to_what_lambdify_was_given_are_not_stored():
    matrix, array, definitions = sp.Matrix([F(x), y]), sp.MutableDenseNDimArray([x]), {"F": sp.Lambda(t, -t)}
    exprs = [matrix, {"array": array}]
    f = alkajit.lambdify((symbol for symbol in (x, y)), exprs, definitions)
    stored = pickle.dumps(f)
    matrix[0] = array[0] = definitions["F"] = 7
    exprs.pop().clear()
    assert pickle.dumps(f) == stored
    column, keyed = reloaded(f)(1, 2)
    assert (column.tolist(), keyed["array"].tolist()) == ([[-1], [2]], [1])


def test_only_the_assignments_and_the_definitions_in_use_are_stored():
    modules = [{"F": sp.Lambda(t, t**2), "unused": sp.Lambda(t, sp.tanh(t)), "q": lambda v: v}, pickletools]
    assignments = [(y, x + 1), (x, F(y)), (y, x * y)]
    f = alkajit.lambdify([x, q(t)], x, modules, cse=lambda _: (assignments, log1p(y) + q(t)))
    assert b"tanh" not in pickle.dumps(f)
    assert reloaded(f)(2, 1) == pytest.approx(math.log(28) + 1)


def test_the_docstring_does_not_work_out_constants():
    f = alkajit.lambdify(x, add(x, sp.Sum(sp.sin(k**2), (k, 1, 10**12))))
    assert "x + Sum(sin(k**2), (k, 1, 1000000000000))" in reloaded(f).__doc__


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: iterate(lambda v: add(mul(sp.cos(v, evaluate=False), y), x), x, 10_000),
        lambda: iterate(lambda v: add(sp.sin(v, evaluate=False), sp.cos(v, evaluate=False)), x, 60),
        lambda: add(*(sp.Pow(x, power, evaluate=False) for power in range(10_000))),
    ],
    ids=["deep", "shared", "wide"],
)
def test_large_expressions(make):
    f = alkajit.lambdify([x, y], make())
    assert reloaded(f)._function.formula.lower() == f._function.formula.lower()


def _with_rows(*rows):
    return {"rows": [("symbol", (), "x", ()), *rows]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rows": None}, "TypeError"),
        ({"result": ("expression", -1)}, "no row -1"),
        ({"result": ("set", [])}, "a result has an unknown form"),
        ({"arguments": ["x"]}, "an argument has an unknown form"),
        ({"maker": "other"}, "the maker 'other'"),
        ({"options": {}}, "lacks 'device'"),
        (_with_rows(("knot", ())), "row 1 has the unknown tag 'knot'"),
        (_with_rows(("node", (1,))), "row 1 has an operand that is not an earlier row"),
        (_with_rows(("node", (0, 0))), "not a class"),
        (_with_rows(("rational", (), "1/2", 1)), "TypeError"),
        (_with_rows(("class", (), "Range"), ("object", (), "1+1"), ("node", (1, 2))), "not an expression"),
    ],
)
def test_a_malformed_state_is_refused(changes, cause):
    load, (version, state) = alkajit.lambdify(x, x).__reduce__()
    with pytest.raises(alkajit.ArgumentValueError, match=f"malformed.*{cause}"):
        load(version, state | changes)


def test_format_2_opens():
    g = pickle.loads((ROOT / "tests" / "data" / "format_2.pickle").read_bytes())
    value, by_x, by_group, by_table = g(3, 2, [5, 7])  # of c[0]*x**2 + c[1]*y
    assert (value, by_x, by_group.tolist(), by_table.tolist()) == (59, 30, [7, 9], [9, 2])
    load, (version, state) = g.__reduce__()
    with pytest.raises(alkajit.ArgumentValueError, match=r"malformed.*variables"):
        load(version, state | {"wrt": [((), ((3, ()),))]})


def test_format_3_opens():
    stored = pickle.loads((ROOT / "tests" / "data" / "format_3.pickle").read_bytes())
    values = 3, 2, [5, 7]  # of c[0]*x**2 + c[1]*y
    assert stored["jacobian"](*values).tolist() == [[30, 7, 9, 2]]
    hessian = stored["sparse hessian"]
    assert (hessian.rows.tolist(), hessian.columns.tolist()) == ([0, 0, 1, 2, 3], [0, 2, 3, 0, 1])
    assert hessian(*values).tolist() == [10, 6, 1, 6, 1]
    assert stored["chain"](*values).tolist() == [[10, 6], [0, 2]]  # of d/dx of [value, d/dx], by x and c[0]
    value, by_table = stored["whole table"](7, np.arange(40))  # of c[n]**2
    assert (value, by_table.tolist()) == (49, [0] * 7 + [14] + [0] * 32)
    for function in stored.values():
        assert pickle.dumps(reloaded(function)) == pickle.dumps(function)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ((3, ((0, ()),), (), None), "unknown order"),
        ((1, ((2, ()),), (), None), "no arguments"),
        ((1, ((0, ()),), ()), "TypeError"),
        ((1, ((0, ()),), (), ((0, 1),)), "outside its matrix"),
        ((1, ((0, ()),), (), ((1, 0),)), "IndexError"),
    ],
)
def test_a_malformed_matrix_is_refused(fields, cause):
    load, (version, state) = alkajit.lambdify([x, y], x * y).jacobian([x]).__reduce__()
    with pytest.raises(alkajit.ArgumentValueError, match=f"malformed.*{cause}"):
        load(version, state | {"matrices": [fields]})


def test_a_stored_pattern_is_kept():
    load, (version, state) = alkajit.lambdify([x, y], x**2).jacobian([x, y], sparse=True).__reduce__()
    ((*fields, _),) = state["matrices"]
    wider = load(version, state | {"matrices": [(*fields, ((0, 0), (0, 1)))]})
    assert (wider.columns.tolist(), wider(3, 1).tolist()) == ([0, 1], [6, 0])


def test_what_this_installation_lacks_is_named():
    load, (version, state) = alkajit.lambdify(x, x).__reduce__()
    with pytest.raises(alkajit.UnsupportedError, match=f"stored in format {version + 3}"):
        load(version + 3, "another", "layout")
    with pytest.raises(alkajit.UnsupportedError, match="uses Novelty, which SymPy"):
        load(version, state | _with_rows(("class", (), "Novelty")))
    with pytest.raises(alkajit.ArgumentValueError, match="lacks 'rows'"):
        load(version, {})


_WORKERS = """
import multiprocessing, sys, alkajit, joblib, sympy as sp
x = sp.Symbol("x")
class Triple(sp.Function):
    _imp_ = sp.Lambda(x, 3 * x)
own = sys.argv[1] == "joblib"
f = alkajit.lambdify(x, (Triple(x) if own else 3 * x) + 1)
f(0)
if own:
    values = joblib.Parallel(2)(joblib.delayed(f)(v) for v in (1, 2))
else:
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        values = pool.map(f, (1, 2))
print(*values)
"""


@pytest.mark.parametrize(
    "workers", ["joblib", *sorted({"spawn", "fork"} & {*multiprocessing.get_all_start_methods()})]
)
def test_other_processes_run_it(workers):
    result = run_python("-c", _WORKERS, workers)
    assert result.stdout == "4.0 7.0\n", result.stderr


def test_joblib_memory_knows_an_equal_function(tmp_path):
    evaluate = joblib.Memory(tmp_path, verbose=0).cache(_value_at_two)
    assert evaluate(alkajit.lambdify(x, x**2 + 1)) == 5
    assert evaluate.check_call_in_cache(alkajit.lambdify(x, x**2 + 1))
    assert not evaluate.check_call_in_cache(alkajit.lambdify(x, x**2 + 2))


def _value_at_two(function):
    return function(2)
