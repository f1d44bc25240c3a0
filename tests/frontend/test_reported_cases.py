"""Small inputs after public bug reports against expression compilers, with the right answers.

A case returns (args, expr, inputs, expected) for `lambdify(args, expr)(*inputs)`. Expected values come
from mpmath at 50 digits. Text in their place is what the error from `lambdify` itself must say.
"""

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from sympy import Rational as R

import alkajit
from tests.support.expressions import iterate

GH = "https://github.com/"
SY = GH + "sympy/sympy/issues/"
CASES = []
x, y, a, t = sp.symbols("x y a t")
u = sp.Symbol("u", real=True)
k, n = sp.symbols("k n", integer=True)


def case(source, rtol=1e-13, dtype=None):
    """`source` links to the report."""
    return lambda build: CASES.append(pytest.param(build, rtol, dtype, id=build.__name__))


def A(*values):
    return np.array(values, dtype=float)


def ref(f, *inputs):
    """Apply the mpmath formula f at every broadcast point; batch axes go last."""
    cols = np.broadcast_arrays(*inputs)
    with mp.workdps(50), np.errstate(invalid="ignore"):  # NumPy 1 warns when it casts a NaN
        rows = [
            np.array(f(*[mp.mpmathify(c[i].item()) for c in cols]), dtype=object).astype(complex)
            for i in np.ndindex(cols[0].shape)
        ]
    out = np.stack(rows, -1).reshape(rows[0].shape + cols[0].shape)
    return out if out.imag.any() else out.real


def point(args, expr, f, *inputs):
    return args, expr, inputs, ref(f, *inputs)


# Shapes and memory layout


@case(SY + "24036")
def constant_output():
    """An expression that collapses to a constant gives a scalar for an array input."""
    return point([x], sp.diff(7 * x - 2, x), lambda p: 7, A(-1, 0, 2.5, 9))


@case(SY + "27632")
def matrix_constant_entries():
    """Matrix entries of different shapes (constants, scalars, arrays) are not broadcast."""
    jac = sp.Matrix([x * y + 3 * a, sp.sin(x) + a**2]).jacobian([x, y, a])
    return point(
        [x, y, a],
        jac,
        lambda p, q, r: [[q, p, 3], [mp.cos(p), 0, 2 * r]],
        A(0.1, 0.7, 1.9, -3),
        A(2, 3, 5, 7),
        1.25,
    )


@case(GH + "symengine/symengine.py/issues/400")
def outer_broadcast():
    """Arguments of different shapes cannot be mixed in one call."""
    return point(
        [x, y, a],
        a * sp.exp(-x) + y,
        lambda p, q, r: r * mp.exp(-p) + q,
        A(0, 1, 2).reshape(3, 1),
        A(10, 20),
        3.0,
    )


@case(SY + "15827")
def matrix_symbol():
    """A scalar times a MatrixSymbol is compiled as a matrix product."""
    M = sp.MatrixSymbol("M", 2, 2)
    m = mp.matrix([[1, -2], [4, 3]])
    return [M], 3 * M * M.T + M, (np.array(m.tolist(), float),), np.array((3 * m * m.T + m).tolist(), float)


# Branches


@case(SY + "17269")
def clamp():
    """Max or Min of an array and a constant raises."""
    return point(
        [x, y], sp.Min(sp.Max(x, -1, y), 2), lambda p, q: min(max(p, -1, q), 2), A(-4, -0.5, 1, 8), -0.75
    )


@case(SY + "11306")
def dead_branch_division():
    """A Piecewise branch that is not taken still divides by zero."""
    return point(
        [x],
        sp.Piecewise((1, sp.Eq(x, 0)), ((1 - x**2) / x, True)),
        lambda p: 1 if p == 0 else (1 - p * p) / p,
        0.0,
    )


@case(GH + "cupy/cupy/issues/7872")
def guarded_log():
    """A guarded log fails on the GPU, and a fused kernel ignores the condition."""
    return point(
        [x],
        sp.Piecewise((-x * sp.log(x, 2), x > 0), (0, True)),
        lambda p: -p * mp.log(p, 2) if p > 0 else 0,
        A(-2, 0, 0.25, 0.6),
    )


@case(SY + "19441")
def and_of_scalar_and_array():
    """Piecewise with And conditions (as integrate returns) is not vectorised safely."""
    e = sp.Piecewise((1 / (x * y), sp.Ne(x, 0) & sp.Ne(y, 0)), (-1, True))
    return point([x, y], e, lambda p, q: 1 / (p * q) if p and q else -1, A(0, 2, -5), 4.0)


@case(SY + "21411")
def heaviside_at_zero():
    """Heaviside is unsupported and its value at 0 is unclear."""
    return point(
        [x],
        [sp.Heaviside(x), sp.Heaviside(x, 0), sp.Heaviside(x, 1)],
        lambda p: [(mp.sign(p) + 1) / 2, int(p > 0), int(p >= 0)],
        A(-1, -0.0, 0, 2),
    )


# Numbers


@case(GH + "AMICI-dev/AMICI/pull/3224", rtol=0)
def float_round_trip():
    """Floats are printed with 15 digits, so constants change and equality tests flip."""
    c = 0.1 + 0.2  # needs 17 digits
    return point(
        [x],
        [x - sp.Float(c), sp.Piecewise((1, x >= sp.Float(c)), (0, True))],
        lambda p: [p - mp.mpf(c), int(p >= c)],
        A(c, 0.3),
    )


@case(GH + "numpy/numpy/issues/21326")
def integer_input_overflow():
    """Powers of an integer array wrap around. Integer inputs are converted to floating point."""
    return point([x], x**5 - x, lambda p: p**5 - p, np.array([3, 70_000, -2_000_000]))


@case(GH + "numba/numba/issues/4676", rtol=1e-06, dtype="float32")
def float32_stays():
    """Constants silently promote a float32 kernel to float64."""
    return point(
        [x],
        sp.sqrt(3) * x + R(1, 7),
        lambda p: mp.sqrt(3) * p + mp.mpf(1) / 7,
        A(0.5, 2, 11).astype("float32"),
    )


@case(GH + "astroautomata/PySR/issues/656")
def constant_subexpressions():
    """Functions of constants and named constants fail in a tensor back end."""
    return point(
        [x],
        sp.E * x + sp.cos(2) + sp.Catalan * sp.GoldenRatio,
        lambda p: mp.e * p + mp.cos(2) + mp.catalan * mp.phi,
        A(0, 1.5),
    )


# Roots and complex values


@case(SY + "24981")
def rational_power_negative():
    """x**(1/3) and cbrt differ for negative x. SymPy's value is complex, so a real kernel gives nan; it
    must never give the real cube root."""
    return point([x], x ** R(1, 3), lambda p: mp.cbrt(p) if p >= 0 else mp.nan, A(-27, 0, 5))


@case(GH + "symengine/symengine.py/issues/396")
def complex_from_real():
    """An expression containing I fails unless complex mode is asked for."""
    return point(
        [x], sp.exp(2 * sp.I * x) / (1 + sp.I * x), lambda p: mp.expj(2 * p) / (1 + 1j * p), A(0, 0.4, -3)
    )


@case(
    "https://kiwix.lema.org/stackoverflow.com_en_all_2023-11/questions/"
    "37557687/sympy-complex-expression-to-python-function"
)
def complex_log_of_real():
    """log of a negative real input is nan although the expression is complex. An expression that contains
    I is evaluated in complex arithmetic throughout."""
    return point([x], sp.I * x + sp.log(x - 4), lambda p: 1j * p + mp.log(p - 4), A(1, 6))


@case(SY + "25486")
def branch_cut():
    """A negative zero imaginary part puts sqrt on the other side of its cut. SymPy has no signed zero;
    C99 and NumPy do."""
    return point([x], sp.sqrt(3 / x), lambda p: mp.sqrt(3 / p), np.array([-12 + 0j, 1 + 1j]))


# Arguments


@case(SY + "7249")
def odd_names():
    """Symbol names that are not identifiers break the generated code."""
    s = [sp.Symbol(v) for v in (r"\dot{q}_1", "lambda", "a b", "%tid.x", '"q"', "θ′", "sin", "2x")]
    return point(
        s,
        sum((i + 1) * v for i, v in enumerate(s)) + sp.sin(s[6]),
        lambda *p: sum((i + 1) * v for i, v in enumerate(p)) + mp.sin(p[6]),
        *[A(i + 0.5, 2 * i) for i in range(8)],
    )


@case(SY + "26404")
def derivative_arguments():
    """A Derivative given as an argument is lost once CSE runs."""
    q = sp.Function("q")(t)
    v, w = q.diff(t), q.diff(t, 2)
    return point(
        [t, q, v, w],
        w + v**2 * sp.cos(q) + t * v * sp.cos(q),
        lambda s, p, d, dd: dd + (d * d + s * d) * mp.cos(p),
        0.5,
        A(0.1, 1),
        A(2, 3),
        A(-1, 4),
    )


def _many(count):
    s = sp.symbols(f"p:{count}")
    return point(
        list(s),
        sp.Add(*[(i + 1) * v for i, v in enumerate(s)]),
        lambda *p: mp.fsum((i + 1) * v for i, v in enumerate(p)),
        *[A(1 / (i + 1), i) for i in range(count)],
    )


@case(GH + "csarofeen/pytorch/issues/1993")
def six_hundred_arguments():
    """A fused CUDA kernel overflows the 4096-byte parameter space. 600 pointers take 4800 bytes."""
    return _many(600)


# Size


@case(SY + "24673")
def wide_sum():
    """A long flat sum raises RecursionError."""
    terms = [(p, q) for p in range(64) for q in range(64)]
    return point(
        [x, y],
        sp.Add(*[x**p * y**q / (1 + p + 2 * q) for p, q in terms]),
        lambda v, w: mp.fsum(v**p * w**q / (1 + p + 2 * q) for p, q in terms),
        A(0.5, 0.9),
        A(0.8, 0.3),
    )


@case(GH + "moorepants/learn-multibody-dynamics/issues/121")
def deep_nesting():
    """A deeply nested expression overflows the parser."""
    e = iterate(lambda v: sp.Add(sp.cos(v, evaluate=False), x, evaluate=False), x, 300)
    return point([x], e, lambda p: iterate(lambda v: mp.cos(v) + p, p, 300), A(0.1, 0.9))


@case(GH + "siravan/symjit/issues/5")
def shared_subtrees():
    """Compile time follows the size of the tree, not of the shared graph."""
    e = iterate(lambda v: sp.sin(v) + sp.cos(v) / 3, x, 11)
    return point([x], e, lambda p: iterate(lambda v: mp.sin(v) + mp.cos(v) / 3, p, 11), A(0.2, 2))


# Sums, products, indexing


@case(SY + "27971")
def indexed_sum():
    """CSE lifts a term that depends on the index out of its Sum."""
    w, data = sp.IndexedBase("w"), A(0.2, 0.5, 1.1, 3)
    e = sp.Sum(sp.exp(-x * w[k]) / (1 + sp.exp(-x * w[k])), (k, 0, n - 1))
    xs = A(0.5, 1, 2)
    return (
        [w, n, x],
        e,
        (data, 4, xs),
        ref(lambda p: mp.fsum(1 / (1 + mp.exp(p * float(d))) for d in data), xs),
    )


@case("https://codewithsundeep.com/discussion/solution/37846492")
def finite_product():
    """Sum compiles and Product does not."""
    return point(
        [x],
        sp.Product(1 + x / k**2, (k, 1, 6)),
        lambda p: mp.fprod(1 + p / (i * i) for i in range(1, 7)),
        A(0.5, -4, 3),
    )


# Special functions


@case(SY + "13642")
def sinc_convention():
    """sinc is mapped to the normalised sinc."""
    return point([x], sp.sinc(x), mp.sinc, A(0, 1e-9, 2, -7))


@case(GH + "qutech/qupulse/issues/406")
def erfc_tail():
    """erfc is not available for arrays without SciPy."""
    return point([x], sp.erfc(x), mp.erfc, A(-1, 0.5, 20))


@case(SY + "17898")
def lambert_branches():
    """LambertW and its branch argument are unsupported."""
    return point([x], sp.LambertW(x, -1), lambda x: mp.lambertw(x, -1), A(-0.3, -0.1, -1e-9))


@case(SY + "16536")
def lower_gamma():
    """The incomplete gamma function is missing, and libraries use the regularised one."""
    return point([a, x], sp.lowergamma(a, x), lambda a, x: mp.gammainc(a, 0, x), A(0.5, 3, 7), A(2, 0.1, 30))


@case(SY + "17746")
def runtime_degree():
    """Orthogonal polynomials whose degree is an argument are unsupported."""
    return point([n, x], sp.legendre(n, x), mp.legendre, A(0, 3, 10), A(0.5, -0.3, 0.9))


# The right answer is a clear error


@case(SY + "18569")
def missing_symbol():
    """A free symbol missing from the arguments yields symbolic output."""
    return [x], x * y + 1, (A(1, 2),), "symbol y is not among"


@case(SY + "19735")
def set_of_arguments():
    """A set of arguments is given an arbitrary order."""
    return {x, y}, x - 2 * y, (1.0, 5.0), "no order"


@case(SY + "24056")
def dirac_delta():
    """Differentiating a step leaves DiracDelta, which fails only when called."""
    return [u], sp.diff(sp.exp(u) * sp.Heaviside(u - 1), u), (A(0, 1, 2),), "DiracDelta"


@case(SY + "24318")
def leftover_derivative():
    """Differentiating with a symbol not declared real leaves an unevaluated Derivative."""
    return [x], sp.diff(sp.Abs(x - 2), x), (A(1, 3),), "(?s)Derivative.*real=True"


@case(SY + "27932")
def infinite_sum():
    """An infinite Sum compiles and then fails with an unrelated message."""
    return [x], sp.Sum(x**k / (k**2 + 1), (k, 0, sp.oo)), (0.5,), "Sum over k is infinite"


@pytest.mark.parametrize(("build", "rtol", "expected_dtype"), CASES)
def test_reported_case(build, rtol, expected_dtype, device):
    args, expr, inputs, expected = build()
    if isinstance(expected, str):
        with pytest.raises(alkajit.AlkajitError, match=expected) as caught:
            alkajit.lambdify(args, expr, device=device)
        assert isinstance(caught.value, ValueError | TypeError | NotImplementedError)
        return
    got = np.asarray(alkajit.lambdify(args, expr, cse=True, device=device)(*inputs))
    assert (got.shape, got.dtype) == (expected.shape, expected_dtype or expected.dtype)
    np.testing.assert_allclose(got, expected, rtol=rtol, atol=0)
