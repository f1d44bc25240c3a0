"""Each function's first and second derivatives, against mpmath's differences."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from sympy import I

import alkajit
from alkajit.frontend.lowering.other_rules import sympy_function
from alkajit.frontend.transforms import WrtArg
from reference import elementary
from reference.case import SYMBOLS, a, b, m, n, x, y, z
from reference.gamma import unevaluated
from tests.support.derivatives import Case, compared
from tests.support.functions import FUNCTIONS

TINY = 1e-9
ANYWHERE = [0, TINY, 1, -1, 0.3, -0.7, 2, -2.5, 9]
NOT_ZERO, POSITIVE, INSIDE = ANYWHERE[2:], [0.01, 0.3, 1, 2, 9], [0, TINY, 0.3, -0.7, 0.99]
BEYOND_ONE, BETWEEN_STEPS = [1.01, 2, -2.5, 1e5], [0.3, -0.7, 2.5]
ORACLES = {name: row[0] for name, row in elementary.ORACLES.items()}


def grid(*axes):
    return list(itertools.product(*axes))


def case(expr, exact, points, fixed=()):
    args = [symbol for symbol in SYMBOLS if expr.has(symbol)]
    variables = [at for at, symbol in enumerate(args) if symbol not in fixed]
    return Case(expr, args, variables, exact, [one if isinstance(one, tuple) else (one,) for one in points])


def named(names, points, oracles=ORACLES):
    """Functions that older SymPy lacks are left out."""
    arity = len(points[0]) if isinstance(points[0], tuple) else 1
    return [
        case(function(*[x, y, z][:arity]), oracles[name], points)
        for name in names.split()
        if (function := sp.Pow if name == "pow" else sympy_function(name))
    ]


def of_order(function, exact, orders, points):
    return case(function(n, x), exact, grid(orders, points), [n])


def spherical(cylinder, sign):
    def exact(order, v):
        if v < 0:
            return exact(order, -v) * sign * (-1) ** int(order)
        return cylinder(order + 0.5, v) * mp.sqrt(mp.pi / 2 / v) if v else int(order == (sign - 1) // 2)

    return exact


def by_polynomial(function):
    """SymPy's expanded form, where mpmath's series would be slow, or fail at the ends."""

    def exact(*point):
        *parameters, v = point
        key = (function, *parameters)
        if key not in known:
            known[key] = sp.lambdify(
                x, function(*(sp.Rational(float(one)) for one in parameters), x), "mpmath"
            )
        return known[key](v)

    known = {}
    return exact


def ratio(above, below):
    return mp.fprod([*map(mp.gamma, above), *map(mp.rgamma, below)])


def real_harmonic(degree, order, polar, azimuth):
    value = mp.spherharm(degree, order, polar, azimuth)
    return (value.imag if order < 0 else value.real) * (mp.sqrt(2) if order else 1)


def lower_gamma(shape, v):
    return v**shape / shape * mp.hyp1f1(shape, shape + 1, -v)


def beta_between(p, q, start, end):
    first, last = (v**p / p * mp.hyp2f1(p, 1 - q, p + 1, v) for v in (start, end))
    return last - first


PAIRS = [(0.3, 2), (2, 0.3), (1, 1), (-0.7, 1.5), (0, 1), (1, 0)]
POWERS = [(0.3, 2), (2, -0.3), (1, 1), (1, 0), (2, 0), (1 + TINY, 3)]
REAL = {
    "elementary": [
        *named("exp exp2 expm1 sin cos tan sec sinc cosm1 atan sinh cosh tanh asinh erf erfc", ANYWHERE),
        *named("sech", [*ANYWHERE, 400, -1000]),
        *named("csc acot coth acsch Abs sign arg Heaviside", NOT_ZERO),
        *named("cot csch", [*NOT_ZERO, math.pi / 2]),
        *named("re im conjugate", [0, 1]),
        *named("sqrt Sqrt cbrt Cbrt log log2 log10", POSITIVE),
        *named("log1p asin acos atanh", INSIDE),
        *named("asec acsc acoth", BEYOND_ONE),
        *named("acosh", [1.01, 2, 1e5]),
        *named("asech", [0.01, 0.3, 0.99]),
        *named("floor ceiling frac", BETWEEN_STEPS),
        *named("gamma", [*POSITIVE, 5, -2.5]),
        *named("factorial", [0, 1, 4, 0.3, -2.5]),
        *named("atan2 hypot logaddexp logaddexp2 LeviCivita", PAIRS),
        *named("pow powm1", POWERS),
        *named(
            "Mod Rem Min Max minimum maximum KroneckerDelta", [(0.3, 2), (2, 0.3), (-2.2, 1.5), (2.2, -1.5)]
        ),
        *named("fma SingularityFunction", [(2, 0.3, 1), (2, 0.3, 2.5), (0.3, 2, 1.5)]),
        case(x**n, lambda k, v: v ** int(k), grid([0, 1, 2, 3], [0, -2]), [n]),
        case(sp.log(x, y), mp.log, [(1, 2), (3, 0.5)]),
        case(y / (1 + sp.exp(x)), lambda u, v: v / (1 + mp.exp(u)), [(1, 2), (1000, 2), (-1000, 2)]),
    ],
    "gamma": [
        case(sp.loggamma(x), mp.loggamma, POSITIVE),
        case(unevaluated(sp.digamma, x), mp.digamma, [0.3, 2, -2.5]),
        case(unevaluated(sp.trigamma, x), lambda v: mp.psi(1, v), [0.3, -2.5]),
        of_order(sp.polygamma, lambda k, v: mp.psi(int(k), v), [0, 3], [0.3, 9]),
        case(
            unevaluated(sp.multigamma, x, n),
            lambda p, v: mp.pi ** (p * (p - 1) / 4) * ratio([v - k / 2 for k in range(int(p))], []),
            [(1, 0.5), (2, 1), (5, 3), (4, 30), (3, 0.7)],
            [n],
        ),
        case(sp.beta(x, y), mp.beta, [(1, 1), (0.3, 2), (1e6, 0.5), (-0.5, 0.5), (-1.5, -2.5), (2.5, -4.5)]),
        case(
            sp.binomial(x, y),
            lambda u, v: ratio([u + 1], [v + 1, u - v + 1]),
            [(5, 2), (2, 5), (0, 0), (0, 1), (3, -2), (4, 4), (2.5, 0), (-2.5, 3), (-2.5, 0.5), (1e6, 2.5)],
        ),
        case(sp.binomial(x, n), lambda k, v: mp.binomial(v, k), grid([0, 1, 3], [-1, -3, 0]), [n]),
        case(
            sp.rf(x, y), mp.rf, [(1, 1), (3, 0), (0, 2), (-2, 3), (-2, 0.5), (-2.5, 1), (2.5, -4), (1e6, 0.5)]
        ),
        case(
            sp.rf(x, n),
            lambda k, v: mp.rf(v, k),
            [(0, 0), (2, -3), (2, -2), (2, TINY), (3, TINY - 3), (-3, TINY)],
            [n],
        ),
        case(sp.ff(x, y), mp.ff, [(5, 2), (2, 5), (0, 1), (2.5, 0), (-2.5, 3), (-305.5, 20.25)]),
        case(sp.catalan(x), lambda v: 4**v * ratio([v + 0.5], [v + 2, 0.5]), [0, 3, 0.3, -1, -2, -3, -2.2]),
        case(sp.harmonic(x), mp.harmonic, [0, 1, 0.3, -2.5]),
        case(sp.harmonic(x, n), lambda s, v: -mp.zeta(s, v + 1), grid([0, -1, 2], [0, 2.5]), [n]),
        of_order(sp.zeta, mp.zeta, [0, -1, -2, 2.5], [0.3, 2]),
        of_order(
            sp.dirichlet_eta, lambda s, v: (mp.zeta(s, v / 2) - mp.zeta(s, (v + 1) / 2)) / 2**s, [0, 2], [0.3]
        ),
        of_order(sp.polylog, lambda s, v: mp.polylog(int(s), v), [-3, 0, 1, 2], [0, TINY, 0.005, 0.3, -0.5]),
    ],
    "integrals": [
        *(
            case(function(x), exact, points)
            for function, exact, points in [
                (sp.E1, mp.e1, POSITIVE),
                (sp.Ei, mp.ei, NOT_ZERO),
                (sp.li, mp.li, [0.3, 2]),
                (sp.Li, mp.li, [0.3, 2]),
                (sp.Si, mp.si, ANYWHERE),
                (sp.Shi, mp.shi, ANYWHERE),
                (sp.Ci, mp.ci, POSITIVE),
                (sp.Chi, mp.chi, POSITIVE),
                (sp.fresnels, mp.fresnels, ANYWHERE),
                (sp.fresnelc, mp.fresnelc, ANYWHERE),
                (sp.erfi, mp.erfi, ANYWHERE),
                (sp.erfinv, mp.erfinv, INSIDE),
                (sp.erfcinv, lambda v: mp.erfinv(1 - v), [0.01, 1, 1.7]),
            ]
        ),
        case(sp.erf2(x, y), lambda u, v: mp.erf(v) - mp.erf(u), PAIRS),
        case(sp.erf2inv(x, y), lambda u, v: mp.erfinv(mp.erf(u) + v), [(0, 0), (0.3, 0), (1, -0.5)]),
        case(sp.lowergamma(a, x), lower_gamma, grid([0.01, 1, 2.5, 20, -0.5], [0.01, 1, 2.5, 21])),
        case(
            sp.uppergamma(a, x),
            lambda s, v: mp.gamma(s) - lower_gamma(s, v),
            grid([1e-4, 1, 2.5, 20, -2.5], [0.01, 1, 2.5, 21]),
        ),
        of_order(sp.lowergamma, lower_gamma, [1, 2, 3], [0, -2]),
        of_order(sp.expint, mp.expint, [0, 2.5, -1.5], [0.3, 2]),
        *(
            case(
                function(a, b, x, y),
                exact,
                [(0.5, 2.5, 0.1, 0.6), (1, 1, 0, 0.5), (2, 3, 0, 0.5), (3, 4, 0, 0.7), (9, 12, 0.3, 0.5)],
                [a, b],
            )
            for function, exact in [
                (sp.betainc, beta_between),
                (sp.betainc_regularized, lambda p, q, *ends: beta_between(p, q, *ends) / mp.beta(p, q)),
            ]
        ),
    ],
    "bessel": [
        *(
            one
            for function, exact, points in [
                (sp.besselj, mp.besselj, ANYWHERE),
                (sp.besseli, mp.besseli, ANYWHERE),
                (sp.bessely, mp.bessely, [0.3, 2]),
                (sp.besselk, mp.besselk, [0.3, 2]),
            ]
            for one in [
                *(case(function(k, x), lambda v, k=k, exact=exact: exact(k, v), points) for k in (0, 1)),
                of_order(function, exact, [1e-7, -0.5, 2.5], [0.01, 0.7, 3]),
            ]
        ),
        of_order(sp.besselj, mp.besselj, [0, 1, 2, -1, 5], [0, TINY, -0.7, 9]),
        of_order(sp.jn, spherical(mp.besselj, 1), [0, 1, 2], [0, TINY, -0.7, 9]),
        of_order(sp.yn, spherical(mp.bessely, -1), [0, 2, -1], [0.3, -0.7, 9]),
        case(sp.airyai(x), mp.airyai, ANYWHERE),
        case(sp.airybi(x), mp.airybi, ANYWHERE),
        case(sp.airyaiprime(x), lambda v: mp.airyai(v, 1), [0, 2, -2.5]),
        case(sp.airybiprime(x), lambda v: mp.airybi(v, 1), [0, 2, -2.5]),
    ],
    "polynomials": [
        *(
            of_order(function, by_polynomial(function), orders, [0, 1, -1, 0.3, -30])
            for function, orders in [
                *(
                    (one, [0, 1, 2, 5, -1, -4])
                    for one in (sp.legendre, sp.chebyshevt, sp.chebyshevu, sp.laguerre)
                ),
                *((one, [0, 1, 2, 5]) for one in (sp.hermite, sp.hermite_prob)),
            ]
        ),
        *(
            case(function(n, a, x), by_polynomial(function), grid([0, 1, 4], [0.5, -2], [0, 1, -0.7]), [n, a])
            for function in (sp.assoc_laguerre, sp.gegenbauer)
        ),
        case(
            sp.jacobi(n, a, b, x),
            by_polynomial(sp.jacobi),
            grid([0, 1, 4], [0.5, -0.25], [2], [1, -1, 0.3]),
            [n, a, b],
        ),
        case(
            sp.assoc_legendre(n, m, x),
            by_polynomial(sp.assoc_legendre),
            grid([3], range(-3, 4), [0, -0.7, 0.999]) + grid([2, 5], [0, 2, -2], [1, -1, 1 - TINY, 2]),
            [n, m],
        ),
        of_order(sp.hermite, mp.hermite, [-1, -2], [0, 0.3, -2]),
        case(sp.Znm(n, m, x, y), real_harmonic, grid([2], range(-2, 3), [0.3, 2, 4], [0.7]), [n, m]),
    ],
    "elliptic": [
        case(sp.elliptic_k(m), mp.ellipk, [*INSIDE, 0.12, -30]),
        case(sp.elliptic_e(m), mp.ellipe, [*INSIDE, 0.12, -30]),
        *(
            case(
                function(x, m),
                lambda k, v, exact=exact: exact(v, k),
                [(0, 1), (1, 1), (0.3, 0), (2, 0.5), (-3, -4)],
            )
            for function, exact in [(sp.elliptic_f, mp.ellipf), (sp.elliptic_e, mp.ellipe)]
        ),
        case(sp.elliptic_pi(n, m), mp.ellippi, [(0, 0), (0.5, 0.5), (-3, 0.9)]),
        case(sp.elliptic_pi(n, x, m), lambda k, p, v: mp.ellippi(k, v, p), [(0, 0, 1), (0.5, 0.5, 0.7)]),
        case(sp.LambertW(x), mp.lambertw, [0, TINY, -0.3, 1, 1e5]),
        case(sp.LambertW(x, -1), lambda v: mp.lambertw(v, -1), [-0.3, -0.01]),
    ],
}

# The axes hold the cuts.
PLANE = [0.5, -0.5, 2, -2, 0.5j, -0.5j, 2j, -2j, 1 + 1j, -0.3 + 0.3j, 0.7 - 3j]
PLANE += [v + side for v in (0.5, -0.5, 2, -2) for side in (1e-6j, -1e-6j)]
PLANE += [v + side for v in (0.5j, -2j) for side in (1e-6, -1e-6)]
PLANE = list(map(complex, PLANE))
COMPLEX_PAIRS = [
    (complex(u), complex(v)) for u, v in [(2, 1), (1, 0), (0.5j, 2), (1 + 1j, 0.3 - 2j), (-2 + 1j, 1j)]
]
ON_LINE = [0.3, -0.7, 2, -2.5]
COMPLEX = {
    "holomorphic": [
        *named("exp exp2 expm1 sin cos tan sec sinc cosm1 sinh cosh tanh sech", [*PLANE, 0j, TINY * 1j]),
        *named("log1p asin acos atan asinh atanh", [*PLANE, 0j]),
        *named("sqrt Sqrt cbrt Cbrt log log2 log10 csc cot csch coth", PLANE),
        *named("acosh asec acsc acot asech acsch acoth", PLANE),
        *named("pow powm1", COMPLEX_PAIRS),
        *named("hypot", COMPLEX_PAIRS, {"hypot": lambda u, v: mp.sqrt(u * u + v * v)}),
        *named(
            "atan2",
            COMPLEX_PAIRS,
            {"atan2": lambda v, u: -1j * mp.log((u + 1j * v) / mp.sqrt(u * u + v * v))},
        ),
        *named("fma", [(1j, 2 + 1j, 0j)]),
        case(x ** sp.Rational(5, 2), lambda v: v**2.5, PLANE),
        case(x**n, lambda k, v: v ** int(k), grid([0, 1, 2, 3], [0j, -2 + 0j, 1j]), [n]),
    ],
    "of reals": [
        *(
            case(function(x + I * y), lambda u, v, exact=exact: exact(u + 1j * v), [*PAIRS, (0, -2)])
            for function, exact in [
                (sp.Abs, abs),
                (sp.sign, mp.sign),
                (sp.arg, mp.arg),
                (lambda v: sp.conjugate(v, evaluate=False) ** 2, lambda v: mp.conj(v) ** 2),
            ]
        ),
        *named("sqrt cbrt log asin acosh atanh asech", ON_LINE),
        case(sp.exp(x * (1 + I)), lambda v: mp.exp(v * (1 + 1j)), ANYWHERE),
        case(x**y, mp.power, [(-2, 1), (-2, 0.5), (-2, 0), (2, 3), (-1, 2)]),
        *(
            of_order(function, exact, [0.5, -2.5], ON_LINE)
            for function, exact in [
                (sp.bessely, mp.bessely),
                (sp.besselk, mp.besselk),
                (sp.hankel1, mp.hankel1),
                (sp.hankel2, mp.hankel2),
            ]
        ),
        case(sp.besselj(n, x), mp.besselj, grid([0, 1, 2], [0, -0.7]) + grid([0.5], ON_LINE), [n]),
        case(sp.besseli(n, x), mp.besseli, grid([0, 1, 2], [0, -0.7]) + grid([0.5], ON_LINE), [n]),
        of_order(sp.hn1, spherical(mp.hankel1, 1), [0, 2], [0.3, 2]),
        of_order(sp.hn2, spherical(mp.hankel2, 1), [0, 2], [0.3, 2]),
        case(
            sp.Ynm(n, m, x, y),
            mp.spherharm,
            [(2, 0, 0, 1), (2, 2, 0, 1), (3, -1, 2, 0), (3, 3, 1, 2)],
            [n, m],
        ),
        case(sp.loggamma(x), mp.loggamma, ON_LINE),
        case(sp.polylog(2, x), lambda v: mp.polylog(2, v), [0, 0.3, 3]),
        case(sp.lowergamma(a, x), lower_gamma, grid([0.5, 2], ON_LINE), [a]),
        case(sp.E1(x), mp.e1, ON_LINE),
        case(sp.Ci(x), mp.ci, ON_LINE),
        case(sp.Chi(x), mp.chi, ON_LINE),
        case(sp.elliptic_k(m), mp.ellipk, [0, *ON_LINE]),
    ],
}
GROUPS = REAL | COMPLEX


@pytest.mark.parametrize("group", GROUPS)
def test_first_and_second_derivatives(device, group):
    wrong = [
        (one.expr, one.points[point], got[point], expected[point])
        for one, got, expected in compared(GROUPS[group], device=device)
        for point in range(len(got))
        if not np.allclose(got[point], expected[point], 1e-11, 1e-13 * abs(expected[point]).max() + 1e-24)
    ]
    assert not wrong


@pytest.mark.auto_tier  # the functions are too many to compile one by one
@pytest.mark.parametrize("group", GROUPS)
def test_each_functions_hessian(device, group):
    for one in GROUPS[group]:
        options = {"dtype": complex} if group in COMPLEX else {}
        f = alkajit.lambdify(one.args, one.expr, device=device, **options)
        columns, count = map(np.array, zip(*one.points, strict=True)), len(one.variables)
        hessians = f.hessian([one.args[at] for at in one.variables])(*columns).reshape(count**2, -1).T
        errors = abs(hessians - one.expected[:, 1 + count :])
        assert (errors <= 1e-11 * abs(one.expected[:, 1:]).max(1, keepdims=True) + 1e-24).all(), one.expr


@pytest.mark.slow
def test_float32_has_series_and_steps_of_its_own(device):
    cases = [one for group in REAL.values() for one in group if one.expr.has(sp.uppergamma, sp.elliptic_pi)]
    for _, got, expected in compared(cases, device=device, dtype="float32"):
        assert (abs(got - expected) <= 2e-5 * abs(expected).max(1, keepdims=True)).all()


REFUSED = [
    *((name, (n, x), "order") for name in ("besselj", "bessely", "besseli", "besselk", "hankel1", "hankel2")),
    *((name, (n, x), "order") for name in ("jn", "yn", "hn1", "hn2", "polygamma", "polylog", "expint")),
    *(
        (name, (n, x), "degree")
        for name in ("legendre", "chebyshevt", "chebyshevu", "hermite", "hermite_prob", "laguerre")
    ),
    *((name, args, "exponent") for name in ("zeta", "dirichlet_eta") for args in [(n,), (n, x)]),
    *((name, (n, a, x), "degree") for name in ("assoc_laguerre", "gegenbauer", "assoc_legendre")),
    *((name, (m, n, x), "parameter") for name in ("assoc_laguerre", "gegenbauer")),
    *((name, (n, m, x, y), "degree") for name in ("jacobi", "Ynm", "Znm")),
    *((name, (m, n, x, y), "order") for name in ("Ynm", "Znm")),
    *((name, (n, b, x, y), "parameter a") for name in ("betainc", "betainc_regularized")),
    *((name, (a, n, x, y), "parameter b") for name in ("betainc", "betainc_regularized")),
    ("jacobi", (m, n, b, x), "parameter a"),
    ("jacobi", (m, a, n, x), "parameter b"),
    ("assoc_legendre", (m, n, x), "order"),
    ("harmonic", (x, n), "order"),
    ("multigamma", (x, n), "dimension"),
    ("factorial2", (n,), "integer"),
]


def test_what_is_refused_is_named_and_only_where_it_varies():
    for name, args, operand in REFUSED:
        function = getattr(sp, name)
        with pytest.raises(alkajit.UnsupportedError, match=rf"\b{name}\b.* by its {operand}"):
            alkajit.lambdify(args, unevaluated(function, *args)).value_and_grad([n])
        stepped = unevaluated(function, *(one.subs(n, sp.floor(n)) for one in args))
        alkajit.lambdify(args, stepped).value_and_grad([n])


def test_every_function_is_tested_or_refused():
    def missing(names, groups, others=()):
        exprs = [one.expr for group in groups.values() for one in group]
        found = {type(part).__name__ for expr in exprs for part in sp.preorder_traversal(expr)}
        return {name for name in names if isinstance(sympy_function(name), type)} - found - set(others)

    complex_of_reals = [name for name, row in FUNCTIONS.items() if not row.real]
    assert not missing(FUNCTIONS, REAL, ["factorial2", *complex_of_reals])
    on_parts = [
        "re",
        "im",
        "floor",
        "ceiling",
        "frac",
        "KroneckerDelta",
        "Mod",
        "Rem",
        "Heaviside",
        "LeviCivita",
    ]
    on_parts += [
        "Min",
        "Max",
        "minimum",
        "maximum",
        "SingularityFunction",
        "harmonic",
        "zeta",
        "dirichlet_eta",
    ]
    assert not missing(
        [name for name, row in FUNCTIONS.items() if row.complex or row.continued], COMPLEX, on_parts
    )


@pytest.mark.parametrize(
    ("expr", "point", "expected"),
    [
        (sp.Abs(x), 0, 0),
        (sp.Abs(x + I * x**2), 0, 0),
        (sp.sign(x + I * x**2), 0, 0),
        (sp.acot(x), 0, -1),
        (sp.log(3 * sp.sech(x)), 400, -1),
        ((1 + sp.exp(x)) ** -0.3 + 1 / sp.sqrt(1 + sp.exp(x)), 800, 0),
        (1 / (x**-1.7 + sp.exp(x)), 0, 0),
        (sp.sqrt(x), 0, math.inf),
        (x**1.5, 0, 0),
        ((x + I * x) ** sp.Rational(3, 2), 0, 0),
        (sp.Pow(0, x, evaluate=False), 2, 0),
        (sp.SingularityFunction(x, 1, 0), 1, 0),
        (sp.SingularityFunction(x, 1, 1), 1, 1),
        (sp.Ynm(1, 1, x, 0), 0, -math.sqrt(3 / 8 / math.pi)),
        (sp.lowergamma(x, sp.floor(x / 9)), 0.5, 0),
        (sp.uppergamma(x, sp.floor(x / 9)), 1, -np.euler_gamma),
    ],
    ids=str,
)
def test_kinks_ends_and_tails(device, expr, point, expected):
    assert alkajit.lambdify([x], expr, device=device).value_and_grad([x])(point)[1] == pytest.approx(expected)


def test_a_singular_determinant_has_its_cofactors(device):
    def derivatives(size):
        matrix = sp.MatrixSymbol("A", size, size)
        entries = list(matrix.as_explicit())
        flat_function = alkajit.lambdify(entries, sp.Determinant(matrix), device=device)._function
        return flat_function.pullback(tuple(map(WrtArg, range(size**2))), (0,))

    first, singular = derivatives(3), [0.0, 1, 2, 0, 3, 5, 0, 7, 4]
    assert first([*singular, 1.0]) == pytest.approx([-23, 0, 0, 10, 0, 0, -1, 0, 0])
    second = first.pullback(tuple(map(WrtArg, range(9))), (4,))
    assert second([*singular, 1.0, 1.0]) == pytest.approx([4, 0, 0, 0, 0, 0, -2, 0, 0])

    large, entries = derivatives(5), np.random.default_rng(0).normal(size=(5, 5))
    np.testing.assert_allclose(
        large([*entries.flat, 1.0]), np.linalg.inv(entries).T.ravel() * np.linalg.det(entries)
    )
    entries[:, 0] = 0
    assert np.isnan(large([*entries.flat, 1.0])[::5]).all()
