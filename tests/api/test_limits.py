"""Past each limit, the refusal needs little time and memory. Just below it, the value is right."""

import math
import sys

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.cli.main import main
from alkajit.frontend.lowering import constant_eval
from alkajit.support import limits as _limits
from tests.support import ROOT, run_python, x

k, j, n = sp.symbols("k j n", integer=True)

# Each case gets its own allowance. Without its check, it would take minutes or gigabytes.
CAPPED = """
import io, itertools, resource, sys, time
import numpy as np, sympy as sp
from alkajit import AlkajitError, lambdify
from alkajit.support import limits as _limits
from alkajit.cli.main import main

x, k, j, n = sp.symbols("x k j n")
a, b = sp.MatrixSymbol("a", 2000, 2000), sp.MatrixSymbol("b", 2000, 1)
small = sp.MatrixSymbol("small", 90, 90)
tower = sp.Pow(9, sp.Pow(9, sp.Pow(9, 9, evaluate=False), evaluate=False), evaluate=False)

def piped(text, most=_limits.OPERATIONS.most):
    sys.stdin, _limits.OPERATIONS.most = io.TextIOWrapper(io.BytesIO(text.encode())), most
    main(["ptx", "--file", "-"])

def doubled(item):
    for _ in range(60):
        item = [item, item]
    return item

lambdify(x, x, device="cpu")([1])
room = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (room, room))
sys.stderr = sys.stdout
for case in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 15, resource.RLIM_INFINITY))
    try:
        eval(case)
    except AlkajitError as error:
        print(error)
    print(end="\\0", flush=True)
"""
REFUSALS = {
    "main(['ptx', '--file', '/dev/zero'])": "over 134,217,728 bytes",
    "piped('x\\n' * 5_000_000)": "over 4,194,304 outputs",
    "piped('x' + '\\u0301\\u0316' * 10**6)": "over 10,000 characters",
    "piped('1' * 10**7)": "too many digits",
    "piped('(' * 10**7, 10**5)": "over 100,000 operations",
    "piped('x+' * 10**7 + 'x', 10**5)": "over 100,000 operations",
    "piped('sin(x)·' * 10**7 + 'x', 10**5)": "over 100,000 operations",
    "piped('-' * 10**7 + 'x')": "over 2,000,000 operations",
    "lambdify(x, sp.Basic.__new__(sp.Add, *[x] * 3_000_000))": "over 2,000,000 operations",
    "lambdify(a, a.I)": "over 2,000,000 operations",
    "lambdify(small, (small + small.T).I)": "over 2,000,000 operations",
    "lambdify(a, sp.Inverse(sp.HadamardProduct(a, a.T)))": "over 2,000,000 operations",
    "lambdify(x, sp.Inverse(sp.Matrix(90, 90, sp.symbols('p:8100'))))": "over 2,000,000 operations",
    "lambdify(a, sp.Determinant(a))": "over 2,000,000 operations",
    "lambdify([a, b], a.I * b)": "over 2,000,000 operations",
    "lambdify([a, b], a * b)": "over 2,000,000 operations",
    "lambdify(a, a**2)": "over 2,000,000 operations",
    "lambdify(itertools.repeat(x), x)": "over 1,000,000 arguments",
    "lambdify(range(10**15), x)": "over 1,000,000 arguments",
    "lambdify(x, [x] * 5_000_000)": "over 4,194,304 outputs",
    "lambdify(x, doubled(x))": "over 4,194,304 outputs",
    "lambdify(x, [sp.SparseMatrix(2000, 2000, {})] * 99)": "over 4,194,304 outputs",
    "lambdify(x, sp.Sum(x / k, (k, 1, 10**15)))": "over 1,000,000,000,000 terms",
    "lambdify(x, sp.Sum(x / k, (k, 1, sp.Float(2) ** 2**34)))": "over 1,000,000,000,000 terms",
    "lambdify([x, n], sp.Sum(x / k, (k, 1, n)), device='cpu')(1, -1e15)": "over 1,000,000,000,000 terms",
    "lambdify(n, sp.Sum(k / j, (k, 1, n), (j, 1, n)), device='cpu')(1e8)": "a nest of Sums",
    "lambdify([x, n], sp.multigamma(x, n), device='cpu')(1, 1e15)": "over 1,000,000,000,000 terms",
    "lambdify(x, x * sp.stieltjes(2, tower, evaluate=False))": "takes SymPy too long",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on resources")
def test_refusals_under_a_cap_on_time_and_memory():
    result = run_python("-c", CAPPED, *REFUSALS)
    messages = result.stdout.split("\0")
    for (case, refusal), message in zip(REFUSALS.items(), messages, strict=False):
        assert refusal in message, case
    assert (result.returncode, len(messages)) == (0, len(REFUSALS) + 1)


def test_the_manual_states_each_limit():
    page = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    limits = [limit for limit in vars(_limits).values() if isinstance(limit, _limits.Limit)]
    assert limits
    assert not [limit for limit in limits if f"{limit.most:,}" not in page]


def test_text_that_repeats_itself_counts_once(monkeypatch, capsys):
    monkeypatch.setattr(_limits.OPERATIONS, "most", 100)
    text = "x"
    for _ in range(8):
        text = f"({text})*({text})/2 + 1"
    assert main(["eval", f"{text} # {'+' * 200}", "x=0"]) == 0
    expected = 0
    for _ in range(8):
        expected = expected**2 / 2 + 1
    assert float(capsys.readouterr().out) == pytest.approx(expected, rel=1e-13)


def test_only_matrices_without_zeros_are_counted_by_their_size(monkeypatch):
    monkeypatch.setattr(_limits.OPERATIONS, "most", 400)
    v, a = sp.MatrixSymbol("v", 9, 1), sp.MatrixSymbol("a", 5, 5)
    inverse = alkajit.lambdify(v, sp.Inverse(sp.DiagMatrix(v)))(np.arange(1, 10))
    np.testing.assert_allclose(inverse, np.diag(1 / np.arange(1, 10)))
    values = np.random.default_rng(0).random((5, 5))
    np.testing.assert_allclose(alkajit.lambdify(a, a.I)(values), np.linalg.inv(values))


def test_a_loop_past_the_limit_is_nan_where_the_host_cannot_tell(device):
    f = alkajit.lambdify(n, sp.Sum(k, (k, 1, n)), device=device)
    np.testing.assert_array_equal(f([3, 1e15, -1e15]), [6, np.nan, np.nan])


def test_the_limit_on_a_nest_counts_only_the_passes_that_run(monkeypatch):
    monkeypatch.setattr(_limits.TERMS, "most", 100)
    square = alkajit.lambdify(n, sp.Sum(k * j, (k, 1, n), (j, 1, n)))
    assert square(10) == 55**2
    with pytest.raises(alkajit.TableIndexError, match="a nest"):
        square(11)
    hoisted = alkajit.lambdify(n, sp.Sum(j * sp.Sum(k, (k, 1, n)), (j, 1, n)))
    assert hoisted(100) == 5050**2


@pytest.mark.parametrize("wrap", [np.asarray, np.ma.array])
@pytest.mark.parametrize("shape", [(2**31, 1), (2**32, 1), (0, 2**32, 1)])
def test_a_call_has_fewer_points_than_an_int64_counts(shape, wrap):
    f = alkajit.lambdify([x, n], x + n)
    for call in (f, f.sum, f.argmax):
        with pytest.raises(alkajit.ShapeError, match="over 9,223,372,036,854,775,807 points"):
            call(wrap(np.broadcast_to(1.0, shape)), np.broadcast_to(1.0, 2**32))


@pytest.mark.parametrize("calls", [10, 5000])
def test_a_slow_constant_is_left_to_the_kernel_or_refused(calls, monkeypatch):
    attempts = [attempt._replace(calls=calls) for attempt in constant_eval._ATTEMPTS]
    monkeypatch.setattr(constant_eval, "_ATTEMPTS", attempts)
    before = mpmath.mp.prec, sys.gettrace()
    third = sp.Rational(1, 3)
    f = alkajit.lambdify(x, [x * sp.elliptic_pi(third, third / 2), sp.elliptic_pi(2, third)])
    assert f(1) == pytest.approx([float(mpmath.ellippi(1 / 3, 1 / 6)), math.nan], rel=1e-14, nan_ok=True)
    with pytest.raises(alkajit.UnsupportedError, match=r"stieltjes\(3\) takes SymPy too long"):
        alkajit.lambdify(x, x * sp.stieltjes(3))
    assert (mpmath.mp.prec, sys.gettrace()) == before


def test_a_constant_that_is_slow_at_many_digits_is_worked_out_at_fewer(monkeypatch):
    first, second = constant_eval._ATTEMPTS
    monkeypatch.setattr(constant_eval, "_ATTEMPTS", [first._replace(calls=10), second])
    assert alkajit.lambdify(x, x * sp.LambertW(-2))(1) == complex(mpmath.lambertw(-2))
