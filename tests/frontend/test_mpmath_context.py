"""The user's `mpmath.mp` keeps its precision, whatever threads use alkajit or mpmath."""

import threading
from concurrent.futures import ThreadPoolExecutor

import mpmath
import pytest
import sympy as sp

import alkajit
from alkajit import egraph
from alkajit.frontend.lowering import constant_eval
from alkajit.support import locks
from tests.support import x, y

R = sp.Rational
CONSTANT = sp.polygamma(1, R(22, 7))  # which SymPy evaluates in the global context


@pytest.fixture
def changes(monkeypatch):
    """A list that records, for each write to the global precision, whether the lock was held."""
    found, context = [], type(mpmath.mp)
    precision = context.prec

    def write(self, bits):
        if self is mpmath.mp:
            found.append(locks.SYMPY._is_owned())
        precision.fset(self, bits)

    monkeypatch.setattr(context, "prec", property(precision.fget, write))
    return found


@pytest.mark.slow
def test_threads_leave_the_precision_as_it_was():
    kinds = [sp.zeta, sp.digamma, sp.Ei, sp.airyaiprime, lambda v: sp.besselk(1, v)]
    constants = [kinds[number % 5](R(7 * number + 22, 7)) for number in range(20)]
    start = threading.Barrier(4)

    def value(constant):
        start.wait()
        return alkajit.lambdify(x, constant * x, device="cpu")(1.0)

    with mpmath.workprec(71), ThreadPoolExecutor(4) as pool:
        values = list(pool.map(value, constants))
        assert mpmath.mp.prec == 71
    assert values == [float(constant.evalf(30)) for constant in constants]


def test_common_constants_never_touch_the_global_context(changes):
    constants = [sp.gamma(R(22, 7)), sp.besselk(1, sp.zeta(3)), sp.airyai(sp.sqrt(2) + sp.I), sp.LambertW(-2)]
    constants += [sp.LambertW(2, -1), sp.Chi(2), sp.elliptic_pi(R(1, 3), R(1, 5)), sp.rf(R(1, 3), R(2, 7))]
    expr, expected = [x * one + y for one in constants], [complex(one.evalf(30)) for one in constants]
    changes.clear()
    assert alkajit.lambdify([x, y], expr)(1.0, 0.0) == expected
    assert not changes


def test_the_private_context_has_zeta_far_up_the_critical_line():
    point = R(1, 2) + 10**6 * sp.I  # where mpmath takes the Riemann-Siegel formula
    assert complex(constant_eval._value(sp.zeta(point), 15, strict=True)) == pytest.approx(
        mpmath.zeta(0.5 + 1e6j)
    )


def guarded_run(expr):
    graph, a = egraph.EGraph("cpu"), sp.Wild("a")
    graph.add(expr * sp.besselj(1, R(22, 7)))  # SymPy can find this sign only by evaluating
    graph.run([egraph.Rule(sp.Abs(a), a, when=a > 0)])


@pytest.mark.parametrize(
    "use",
    [
        lambda expr: alkajit.lambdify([x, y], expr),
        lambda expr: alkajit.lambdify([x, y], expr, "mpmath"),
        lambda expr: alkajit.lambdify([x, y], expr).__doc__,
        lambda expr: alkajit.lambdify([x, y], expr)._repr_html_(),
        lambda expr: alkajit.lambdify(x, x)(CONSTANT),
        lambda expr: alkajit.improve(x + 1, {x: (1, 10**20 * CONSTANT)}),
        guarded_run,
    ],
    ids=["lambdify", "mpmath", "docstring", "notebook", "value", "improve", "e-graph"],
)
def test_sympy_changes_the_precision_only_under_the_lock(use, changes):
    sp.core.cache.clear_cache()  # so the constants are new objects, which have not yet learnt their signs
    expr = sp.polygamma(*CONSTANT.args) * x + sp.erf(R(2, 9)) * y + 1
    changes.clear()
    use(expr)
    assert set(changes) == {True}
