"""Each choice of each feature with each of every other, against SymPy and NumPy.

`--rounds N` draws N sets of cases that cover all the pairs, each with other neighbours and other values.
"""

import contextlib
import functools
import itertools
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.runtime import cache
from tests.support import libraries
from tests.support.libraries import GPU, HOST, IMMUTABLE, NEVER_REVERSED, STAGED, enable_x64
from tests.support.reductions import REDUCTIONS

x, (y, a) = sp.Symbol("x"), sp.symbols("y a", positive=True)  # x may be complex
k, n, table = sp.Symbol("k", integer=True), sp.Symbol("n", integer=True), sp.IndexedBase("c")
TERMS, ENTRIES, A = 5, np.array([0.5, -1.25, 2, 0.75, -0.5, 1.5], "float32"), 1.25

NUMBERS = {
    "polynomial": sp.expand((x + y + a) ** 4) / 81,
    "rational": x / (y + a) + a / (x**2 + 9) / y,
    "elementary": sp.sin(a * x) * sp.cos(y) + sp.exp(-x / y) * y**a + sp.log(x + 2) * sp.sqrt(y),
    "special": x * sp.besselj(2, y) + sp.gamma(y + a) * sp.erf(y) / 9 + sp.Ei(-y),
    "branches": sp.Piecewise((x * sp.sqrt(y - 1), y > a), (sp.log(2 - y) + x, True)),
    "loop": sp.Sum(sp.cos(k * y) * x**k / (k + a) / 2**k, (k, 1, n)),
    "table": sp.Sum(table[k] * (y / 3) ** k, (k, 0, n)) * x + table[1],
    "complex inside": x * sp.Abs(sp.exp(sp.I * y) + 2 * a) ** 2,
    "complex": sp.exp(sp.I * a * y) / (x + 2 * sp.I),
}
OTHERS = {
    "condition": (y > a) | (y < sp.Rational(3, 4)),
    "matrix": sp.Matrix([[x * y, 1], [sp.sin(y), x * y]]),
    "several": [x / y, y > a, sp.Integer(2)],
}
SHAPES = {"tiny": (2, 3), "wide": (3, 701), "tall": (2100, 2), "large": (300, 257)}
LAYOUTS = {  # how the library's array is made from the values, and the view of it that gives them back
    "contiguous": (lambda v: v, lambda v, _: v),
    "transposed": (np.transpose, lambda v, _: v.T),
    "strided": (lambda v: np.repeat(v, 2, -1), lambda v, _: v[:, ::2] if v.ndim > 1 else v[::2]),
    "reversed": (lambda v: v[::-1], np.s_[::-1]),
    "grid": (lambda v: v, lambda v, _: v),
    "scalar": (lambda v: v, lambda v, _: v),
}
DTYPES = {name: (name, name) for name in ("float64", "float32", "int32")}
DTYPES |= {
    "mixed": ("float32", "float64"),
    "c128": ("complex128", "float64"),
    "c64": ("complex64", "float32"),
}
WRAPPED = {  # and the library of the arrays inside
    **dict.fromkeys(["masked", "pandas", "xarray", "dask"], "numpy"),
    **dict.fromkeys(["xarray-gpu", "dask-gpu"], "cupy"),
    **{"autograd": "torch", "autograd-gpu": "torch-gpu", "traced": "jax", "traced-gpu": "jax-gpu"},
}
ON_HOST = [*HOST, *(name for name, inside in WRAPPED.items() if inside in HOST)]
ON_GPU = [*GPU, STAGED, *(name for name, inside in WRAPPED.items() if inside in GPU)]
FEATURES = {
    "kind": [*NUMBERS, *OTHERS],
    "dtype": list(DTYPES),
    "shape": list(SHAPES),
    "layout": list(LAYOUTS),
    "math": ["safe", "strict", "fast"],
    "reduction": [None, *REDUCTIONS],
    "axis": [None, 0, 1],
    "gradient": [None, "value_and_grad", "jacobian", "sparse hessian"],
    "route": ["call", "out", "capture"],
    "cache": ["cold", "disk"],
    "pickled": [False, True],
}


def pairs(first, ones, second, others):
    return {frozenset([(first, one), (second, other)]) for one in ones for other in others}


REFUSED = dict.fromkeys(pairs("gradient", ["value_and_grad"], "kind", OTHERS), "one number")
REFUSED |= dict.fromkeys(pairs("gradient", ["sparse hessian"], "kind", OTHERS), "one number|a condition")
REFUSED |= dict.fromkeys(pairs("gradient", ["jacobian"], "kind", ["condition", "several"]), "a condition")
REFUSED |= dict.fromkeys(pairs("route", ["out"], "library", IMMUTABLE), "read-only")
REFUSED |= dict.fromkeys(pairs("route", ["out"], "library", WRAPPED), "out=")
REFUSED |= dict.fromkeys(pairs("route", ["capture"], "library", WRAPPED), "capture|traced|gradient")
IMPOSSIBLE = pairs("layout", ["reversed"], "library", [*NEVER_REVERSED, "autograd", "autograd-gpu"])
IMPOSSIBLE |= pairs("dtype", ["int32"], "library", ["autograd", "autograd-gpu"])
IMPOSSIBLE |= pairs("layout", ["scalar"], "library", ["autograd", "autograd-gpu"])
IMPOSSIBLE |= pairs("layout", ["transposed"], "library", ["numba", "alkajit"])


def pairs_in(case):
    return set(map(frozenset, itertools.combinations(case.items(), 2)))


def covering(seed, arrays):
    """A case that is refused shows nothing of its other pairs, and so does not count for them."""
    rng, features = random.Random(seed), FEATURES | {"library": arrays}
    wanted = [
        frozenset(pair)
        for names in itertools.combinations(features, 2)
        for pair in itertools.product(*([(name, choice) for choice in features[name]] for name in names))
    ]
    rng.shuffle(wanted)
    left, barred = set(wanted) - IMPOSSIBLE, IMPOSSIBLE | REFUSED.keys()
    for pair in wanted:
        if pair in left:
            case = dict(pair)
            for name in (name for name in rng.sample(list(features), len(features)) if name not in case):
                choices = rng.sample(features[name], len(features[name]))
                new = [{frozenset([(name, choice), item]) for item in case.items()} for choice in choices]
                scores = [len(found & left) if barred.isdisjoint(found) else -1 for found in new]
                case[name] = choices[scores.index(max(scores))]
            if IMPOSSIBLE.isdisjoint(pairs_in(case)):
                left -= pairs_in(case) & REFUSED.keys() or pairs_in(case)
                yield {name: case[name] for name in features}


def pytest_generate_tests(metafunc):
    cases = [
        pytest.param(case, seed, id="-".join(map(str, [seed, *case.values()])), marks=marks)
        for seed in range(metafunc.config.getoption("--rounds"))
        for arrays, marks in [(ON_HOST, []), (ON_GPU, [pytest.mark.gpu])]
        for case in covering(seed, arrays)
    ]
    metafunc.parametrize(("choices", "seed"), cases)


@functools.cache
def oracles(kind, gradient, by_y):
    """For each result, its shape and a NumPy function of its entries."""
    expr = (NUMBERS | OTHERS)[kind]
    closed = expr.subs(n, TERMS).doit() if kind in ("loop", "table") else expr
    if kind == "table":
        closed = closed.subs({table[index]: float(entry) for index, entry in enumerate(ENTRIES)})
    if kind == "complex inside":
        closed = sp.expand_complex(closed / x) * x
    results = closed if kind == "several" else [closed]
    match gradient:
        case "value_and_grad":
            results = [closed, *map(closed.diff, (x, y, a))]
        case "jacobian":
            results = [sp.Matrix(sp.flatten([closed])).jacobian([x, y, a])]
        case "sparse hessian":
            sparse = alkajit.lambdify([x, y, a, n, table], expr).hessian([x, y, a], sparse=True)
            results = [sp.Array(np.array(sp.hessian(closed, [x, y, a]))[sparse.rows, sparse.columns])]
    if by_y:
        results = [
            one.diff(y) if hasattr(one, "shape") or isinstance(one, sp.Expr) else sp.S.Zero for one in results
        ]
    return [
        (shape := getattr(one, "shape", ()), sp.lambdify([x, y, a], list(one) if shape else [one], "scipy"))
        for one in results
    ]


def expected_values(case, xs, ys, by_y=False):
    """Each result at each point, or its derivative, in float64."""
    xs, ys = (np.asarray(one, np.promote_types(np.asarray(one).dtype, float)) for one in (xs, ys))
    batch = np.broadcast_shapes(xs.shape, ys.shape)
    with np.errstate(invalid="ignore", divide="ignore"):
        return [
            np.reshape([np.broadcast_to(entry, batch) for entry in oracle(xs, ys, A)], shape + batch)
            for shape, oracle in oracles(case.kind, case.gradient, by_y)
        ]


def draw(case, rng):
    """Exact in every dtype, so that conditions do not rest on rounding."""
    rows, columns = SHAPES[case.shape]
    shapes = {"grid": [(rows, 1), (columns,)], "scalar": [(rows, columns), ()]}
    xs, ys = (
        rng.integers(512, 3072, shape) / 1024 for shape in shapes.get(case.layout, [(rows, columns)] * 2)
    )
    if case.dtype == "int32":
        xs, ys = np.ceil(xs), np.ceil(ys)
    xs = xs + 1j * rng.integers(-64, 64, xs.shape) / 128 if case.dtype.startswith("c") else xs
    of_x, of_y = DTYPES[case.dtype]
    return xs.astype(of_x), ys.astype(of_y) if ys.ndim else float(ys)


def placed(case, values):
    if not np.ndim(values):
        return values
    stored, select = LAYOUTS[case.layout]
    array = libraries.view(libraries.put(case.inside, stored(values)), select)
    match case.library.removesuffix("-gpu"):
        case "masked":
            return np.ma.array(array, mask=np.zeros(array.shape, bool))
        case "pandas":
            pandas = pytest.importorskip("pandas")
            whole = np.broadcast_to(array, SHAPES[case.shape])
            return pandas.DataFrame(whole) if array.ndim == 2 else pandas.Series(array)
        case "xarray":
            named = pytest.importorskip("xarray").DataArray(array, dims=["row", "column"][-array.ndim :])
            return named.squeeze()
        case "dask":
            return pytest.importorskip("dask.array").from_array(array, [2 * n // 3 + 1 for n in array.shape])
        case "autograd":
            return array.requires_grad_()
    return array


def read(case, result, shape):
    """`shape` is that of the result at one point."""
    match case.library.removesuffix("-gpu"):
        case "pandas" if shape and hasattr(result, "columns"):
            entries = np.array([result[at if at[1:] else at[0]] for at in np.ndindex(shape)])
            return entries.reshape(shape + entries.shape[1:])
        case "masked" | "pandas":
            assert not np.ma.is_masked(result)
            return np.asarray(result)
        case "xarray":
            result = result.data
        case "dask":
            result = result.compute()
    return libraries.read(result)


def compiled(case):
    device = "cuda" if case.library == STAGED else "cpu" if case.library in ON_HOST else "auto"
    f = alkajit.lambdify([x, y, a, n, table], (NUMBERS | OTHERS)[case.kind], device=device, math=case.math)
    if case.gradient == "sparse hessian":
        f = f.hessian([x, y, a], sparse=True)
    elif case.gradient:
        f = getattr(f, case.gradient)([x, y, a])
    f = pickle.loads(pickle.dumps(f)) if case.pickled else f
    return functools.partial(getattr(f, case.reduction), axis=case.axis) if case.reduction else f


def listed(results):
    return results if isinstance(results, list) else [results]


def results_of(case, values, plain):
    """`plain` are the values as NumPy's."""
    if case.cache == "disk":
        compiled(case)(*values)
        cache._recent.clear()
    f = compiled(case)
    if case.route == "out":
        like = f(*plain)
        outs = [libraries.put(case.inside, np.zeros_like(one)) for one in listed(like)]
        f = functools.partial(f, out=outs if isinstance(like, list) else outs[0])

    def run(xs):
        with alkajit.capture() if case.route == "capture" else contextlib.nullcontext() as graph:
            results = f(xs, *values[1:])
        if graph:
            graph.launch()
        return listed(results)

    if not case.library.startswith("traced"):
        return run(values[0])
    jax = libraries.module_of(case.inside)
    with enable_x64(True):
        return jax.jit(run)(values[0])


def check_autograd(case, results, tensor, derivatives, tolerance):
    """The gradient by y of the sum of all real parts, which for a sum is the same as without one."""
    total = sum(one.real.sum() for one in results if one.requires_grad)
    (got,) = libraries.module_of(case.inside).autograd.grad(total, tensor)
    expected, sizes = (
        sum(part(derivative).reshape(-1, *SHAPES[case.shape]).sum(0) for derivative in derivatives)
        for part in (np.real, abs)
    )
    if case.layout == "grid":
        expected, sizes = expected.sum(0), (sizes + 1).sum(0)
    assert np.all(abs(libraries.read(got) - expected) <= 10 * tolerance * (1 + sizes))


def check(case, got, values, tolerance):
    """`values` are those at each point."""
    error = tolerance * (1 + abs(values.astype(complex)))
    if not case.reduction:
        assert got.shape == values.shape
        assert np.all(abs(got - values.astype(complex)) <= error)
        return
    axes = [-2, -1] if case.axis is None else [case.axis - 2]
    values, error = (np.moveaxis(one, axes, range(-len(axes), 0)) for one in (values, error))
    values, error = (one.reshape(*one.shape[: -len(axes)], -1) for one in (values, error))
    assert got.shape == values.shape[:-1]
    wide = values.astype(np.clongdouble)
    if case.reduction in ("any", "all"):
        is_sure = np.all((values == 0) | (abs(wide) > error), -1)
        assert np.all((got == getattr(values, case.reduction)(-1)) | ~is_sure)
    elif case.reduction.endswith(("min", "max")):  # rounding may swap close values
        if case.reduction.startswith("arg"):
            got = np.take_along_axis(values, got[..., None], -1)[..., 0]
        assert np.all(abs(got.real - getattr(wide.real, case.reduction[-3:])(-1)) <= 2 * error.max(-1))
        assert np.all((abs(wide - got[..., None]) <= error).any(-1))
    elif case.reduction == "prod":
        with np.errstate(all="ignore"):
            logarithm, slack = np.log(abs(wide)).sum(-1), (error / abs(wide)).sum(-1)
            is_near = abs(got / np.exp(np.log(wide).sum(-1)) - 1) <= 2 * slack
            is_as_extreme = np.sign(logarithm) * np.log(abs(got.astype(complex))) > 69
        assert np.all(np.where(abs(logarithm) < 70, is_near | (slack > 0.5), is_as_extreme))
    else:
        expected = np.sqrt((abs(wide) ** 2).sum(-1)) if case.reduction == "norm" else wide.sum(-1)
        count = values.shape[-1] if case.reduction == "mean" else 1
        assert np.all(abs(got - expected / count) <= error.sum(-1) / count)


def refusals(case, choices):
    reasons = [REFUSED[pair] for pair in pairs_in(choices) & REFUSED.keys()]
    is_complex = case.kind == "complex" or (case.dtype.startswith("c") and case.kind != "condition")
    if is_complex and case.library.startswith("autograd") and case.reduction in ("min", "max"):
        reasons.append("complex values has no derivative")
    return reasons


def test_a_pairing_works_or_is_refused_by_name(choices, seed):
    case = SimpleNamespace(**choices, inside=WRAPPED.get(choices["library"], choices["library"]))
    xs, ys = draw(case, np.random.default_rng(seed))
    entries = libraries.put(case.inside, ENTRIES)
    values = placed(case, xs), placed(case, ys), A, TERMS, entries
    plain = xs, ys, A, TERMS, ENTRIES
    if reasons := refusals(case, choices):
        with pytest.raises(alkajit.AlkajitError, match="|".join(reasons)):
            results_of(case, values, plain)
        return
    is_single = all(one.dtype in ("float32", "complex64") for one in (xs, ys) if np.ndim(one))
    results, tolerance = results_of(case, values, plain), 2e-5 if is_single else 1e-13
    for result, expected in zip(results, expected_values(case, xs, ys), strict=True):
        got = read(case, result, expected.shape[:-2])
        if got.dtype.kind in "fc":
            assert got.real.dtype == ("float32" if is_single else "float64")
        check(case, got, expected, tolerance)
    if case.library.startswith("autograd") and case.reduction in (None, "sum") and case.kind != "condition":
        check_autograd(case, results, values[1], expected_values(case, xs, ys, by_y=True), tolerance)
