"""What a notebook shows of a function and of a report."""

import pickle
from collections import namedtuple
from html.parser import HTMLParser

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit import lambdify
from tests.support import run_python, x, y, z

A = np.linspace(1, 2, 10)
OUR_TAGS = {"div", "code", "pre", "details", "summary", "ul", "li"} | {
    "table",
    "thead",
    "tbody",
    "tr",
    "th",
    "td",
}


class Page(HTMLParser):
    """`literal` is the text that MathJax skips, and `typeset` what it finds between dollars in the rest."""

    def __init__(self, shown):
        super().__init__()
        self.open, self.literal, self.prose, self.folded, self.rows = [], [], "", "", []
        self.feed(html := shown._repr_html_())
        self.close()
        self.size, self.typeset = len(html), self.prose.split("$")[1::2]
        assert not self.open
        assert self.prose.count("$") % 2 == 0

    def handle_starttag(self, tag, attributes):
        assert tag in OUR_TAGS
        assert attributes in ([], [("style", "text-align: left")])
        self.open.append(tag)
        self.rows += [[]] * (tag == "tr")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, text):
        if self.open[-1] in ("code", "pre"):
            self.literal.append(text)
        else:
            self.prose += text
        if self.open[-2:] == ["details", "pre"]:
            self.folded += text
        if "tr" in self.open:
            self.rows[-1].append(text)


def doubled(times):
    expr = x
    for _ in range(times):
        expr = sp.Add(sp.sin(expr, evaluate=False), expr, evaluate=False)
    return expr


@pytest.mark.parametrize("stored", [False, True])
def test_a_function_shows_its_formula_signature_and_device(stored):
    alpha = sp.Symbol(r"\alpha_{1}")
    expr = sp.Piecewise((sp.sqrt(x) / alpha, (x < y) & (y > 0)), (0, True))
    f = lambdify([(x, y), alpha], expr, device="cuda:3", dtype=np.float32, math="fast")
    page = Page(pickle.loads(pickle.dumps(f)) if stored else f)
    assert page.typeset == [rf"\displaystyle {sp.latex(expr)}"]
    assert page.literal[:2] == [r"compiled((x, y), \alpha_{1})", str(expr)]
    assert page.rows[1:] == [["Device", "cuda:3"], ["Options", "dtype float32, math fast, effort 1"]]


def test_each_output_and_assignment_has_a_row():
    pair = namedtuple("pair", "first second")
    f = lambdify([x, y], {"a": pair(x > y, sp.Matrix([[x, 1]])), y: [sp.zeros(0, 2), sp.Array(x)]})
    assert [(row[0], row[-1]) for row in Page(f).rows[:-2]] == [
        ("['a'][0]", "x > y"),
        ("['a'][1]", "[[x, 1]]"),
        ("[y][0]", "an array of shape (0, 2)"),
        ("[y][1]", "x"),
    ]
    rows = Page(lambdify([x, y], z**2, cse=lambda expr: ([(z, x + y)], expr))).rows
    assert [(row[0], row[-1]) for row in rows[:2]] == [("Formula", "z**2"), ("z =", "x + y")]


@pytest.mark.parametrize("stored", [False, True])
def test_a_gradient_says_what_it_returns(stored):
    table = sp.IndexedBase("c", shape=(100,))
    f = lambdify([x, (y, z), table], x * y * z + table[1])
    g = (pickle.loads(pickle.dumps(f)) if stored else f).value_and_grad([x, (z, y), table[1], table])
    returned = "[value, d/dx, d/d(z, y), d/dc[1], d/dc]"
    for one in (g, pickle.loads(pickle.dumps(g))):
        assert ["Returns", returned] in Page(one).rows
        assert repr(one) == f"<alkajit.CompiledFunction(x, (y, z), c) -> {returned}>"
        assert returned in one.__doc__
        assert "x*y*z + c[1]" in one.__doc__
    assert "d/d" not in repr(f) + f.__doc__ + f._repr_html_()


@pytest.mark.parametrize(
    "name",
    ["</td><script>alert(1)</script>", "a$b", r"\href{u}{v}", "a}{", "a%", "a\\", '"&lt;', r"\(a\)", "a#"],
)
def test_names_stay_text(name):
    symbol, function = sp.Symbol(name), sp.Function(name)
    for args, expr in [
        ([symbol], symbol + 1),
        ([sp.IndexedBase(name)], sp.IndexedBase(name)[0]),
        ([sp.MatrixSymbol(name, 1, 1)], 2 * sp.MatrixSymbol(name, 1, 1)),
        ([function(x)], sp.Matrix([function(x)])),
        ([x], sp.Sum(x * symbol, (symbol, 1, 3))),
    ]:
        page = Page(lambdify(args, expr))
        assert not page.typeset
        assert name in page.literal[1]
    f = lambdify([symbol], {name: 1})
    g = lambdify([symbol], sp.S.One).value_and_grad([symbol])
    f.__name__ = name
    assert Page(f).literal[:2] == [f"{name}({name})", f"[{name!r}]"]
    assert ["Returns", f"[value, d/d{name}]"] in Page(g).rows
    assert Page(f).typeset == Page(g).typeset == [r"\displaystyle 1"]


MANY = sp.symbols("p:3000")
HUGE = {
    "shared graph": lambda: lambdify(x, doubled(200)).value_and_grad([x]),
    "arguments": lambda: lambdify([MANY[n::30] for n in range(30)], sp.Add(*MANY)).value_and_grad(MANY),
    "outputs": lambda: lambdify(x, [doubled(6)] * 3000),
    "matrix": lambda: lambdify(x, x * sp.ones(70, 70)),
    "name": lambda: lambdify(long := sp.Symbol("a" * 10**5), long).value_and_grad([long]),
    "integer": lambda: lambdify(x, x * sp.Integer(10) ** 9999),
    "power": lambda: lambdify(x, sp.Mul(x, sp.Pow(9, -(10**12), evaluate=False), evaluate=False)),
    "long sum": lambda: lambdify(x, x + sp.Sum(sp.sin(y**2), (y, 1, 10**12))),
}


@pytest.mark.parametrize("name", HUGE)
def test_what_is_huge_stays_short(name):
    f = HUGE[name]()
    assert Page(f).size < 12_000
    assert len(repr(f)) < 900
    assert len(f.__doc__) < 3500


def test_outputs_that_are_left_out_are_counted():
    assert ["and 88 more"] in Page(lambdify(x, [x] * 100)).rows


def test_showing_a_function_compiles_nothing_and_leaves_cuda_alone(cache_folder):
    script = """
import sys, alkajit, sympy
x = sympy.Symbol("x")
f = alkajit.lambdify(x, sympy.sin(x), device="cuda", effort=2).value_and_grad([x])
f._repr_html_(), repr(f), f.__doc__
print([name for name in ("cuda.bindings", "cuda.core", "IPython", "scipy") if name in sys.modules])
"""
    result = run_python("-c", script)
    assert result.stdout == "[]\n", result.stderr
    assert not list(cache_folder.iterdir())


def test_a_report_shows_a_table_and_folded_ptx():
    report = lambdify([x, y], x**3 + 2 * x**2 + 5 * x + y).explain(A, A)
    page = Page(report)
    assert page.rows[0] == ["For each point", "as written", "optimised"]
    assert ["pow", "1", "0"] in page.rows
    assert page.rows[-1] == ["all", str(report.operations_before), str(report.operations_after)]
    assert "Bytes for each point: 24" in page.prose
    assert page.folded == report.ptx


def test_long_ptx_is_cut():
    kernel = alkajit.compile_cuda([sp.erf(x + n) for n in range(20)], [x], arch="sm_80")
    page = Page(kernel)
    shown, _ = page.folded.split("\n... (")
    assert kernel.ptx.startswith(shown)
    assert len(shown) < min(len(kernel.ptx) / 2, 25_001)
    assert ["Device", "sm_80"] in page.rows
