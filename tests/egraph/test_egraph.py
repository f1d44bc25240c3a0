"""The e-graph, against a closed form and an oracle of dictionaries."""

import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.codegen.ptx import nvptx
from alkajit.egraph import ASSOCIATIVITY, EGraph, Rule, Stop, kernels, processors, snapshot
from tests.support import x, y, z

a, b, c = WILDS = [sp.Wild(name) for name in "abc"]
f, g, h, t = sp.symbols("f g h t", cls=sp.Function)
LEAVES = sp.symbols("u:12")
SHUFFLES = [Rule(f(a, b), f(b, a)), Rule(f(a, f(b, c)), f(f(a, b), c))]
GROWTH = [Rule(f(a, b), f(h(a), b)), Rule(f(a, b), f(a, h(b)))]


def chain(count):
    expr = LEAVES[0]
    for leaf in LEAVES[1:count]:
        expr = f(leaf, expr)
    return expr


def closed_form(n):
    return 2**n - 1, 3**n - 2 ** (n + 1) + 1 + n


def counts(graph):
    return graph.class_count, graph.row_count


class Oracle:
    """A naive e-graph. An e-node is (operator, children), and `Max` is commutative."""

    def __init__(self):
        self.enodes, self.parents = {}, []

    def find(self, id):
        while self.parents[id] != id:
            id = self.parents[id]
        return id

    def add(self, expr, bound=None):
        if isinstance(expr, sp.Wild):
            return bound[expr]
        key = (expr.func, tuple(self.add(arg, bound) for arg in expr.args)) if expr.args else (expr, ())
        if key not in self.enodes:
            self.enodes[key] = len(self.parents)
            self.parents.append(len(self.parents))
        return self.enodes[key]

    def union(self, first, second):
        self.parents[self.find(first)] = self.find(second)

    def rebuild(self):
        before = None
        while before != (before := self.counts()):
            old, self.enodes = self.enodes, {}
            for (head, args), id in old.items():
                key = head, tuple((sorted if head is sp.Max else list)(map(self.find, args)))
                self.union(self.enodes.setdefault(key, id), id)

    def counts(self):
        return len(set(map(self.find, self.enodes.values()))), len(self.enodes)

    def matches(self, pattern, enodes, id, bound):
        if isinstance(pattern, sp.Wild):
            return [{**bound, pattern: id}] if bound.get(pattern, id) == id else []
        found = []
        for head, args in enodes[id]:
            if head == (pattern.func if pattern.args else pattern):
                for order in {args, args[::-1] if head is sp.Max else args}:
                    partial = [bound]
                    for part, arg in zip(pattern.args, order, strict=True):
                        partial = [more for m in partial for more in self.matches(part, enodes, arg, m)]
                    found += partial
        return found

    def step(self, rules):
        enodes = {self.find(id): [] for id in self.enodes.values()}
        for key, id in self.enodes.items():
            enodes[self.find(id)].append(key)
        found = [
            (id, rule.rhs, m)
            for rule in rules
            for id in enodes
            for m in self.matches(rule.lhs, enodes, id, {})
        ]
        for id, rhs, bound in found:
            self.union(id, self.add(rhs, bound))
        self.rebuild()

    def least_size(self, id):
        sizes = dict.fromkeys(map(self.find, self.enodes.values()), np.inf)
        for _ in range(min(len(sizes), 30)):
            for (_, args), owner in self.enodes.items():
                sizes[self.find(owner)] = min(sizes[self.find(owner)], 1 + sum(sizes[arg] for arg in args))
        return sizes[self.find(id)]


def random_term(rng, leaves, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(leaves)
    head, arity = rng.choice([(f, 2), (f, 2), (g, 2), (h, 1), (t, 3), (sp.Max, 2)])
    args = [random_term(rng, leaves, depth - 1) for _ in range(arity)]
    # SymPy would drop a repeated argument of Max, and flatten a nested one.
    return sp.Expr.__new__(sp.Max, *args) if head is sp.Max else head(*args)


def random_problem(seed):
    rng = random.Random(seed)
    terms = [random_term(rng, LEAVES[:3], 3) for _ in range(8)]
    rules = []
    for _ in range(4):
        lhs = random_term(rng, [*WILDS, *WILDS, LEAVES[0]], 2)
        rules.append(Rule(lhs, random_term(rng, [*sorted(lhs.atoms(sp.Wild), key=str), LEAVES[1]], 2)))
    return terms, rules


@pytest.mark.parametrize("n", range(1, 13))
def test_counts_match_the_closed_form(device, n):
    graph = EGraph(device)
    root = graph.add(chain(n))
    assert graph.run(SHUFFLES) == "saturated"
    assert counts(graph) == closed_form(n)
    assert graph.extract(root).free_symbols == set(LEAVES[:n])


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_match_the_oracle(device, seed):
    terms, rules = random_problem(seed)
    graph, oracle = EGraph(device), Oracle()
    ids = [(graph.add(term), oracle.add(term)) for term in terms]
    for target, first, second in zip((graph, oracle), *ids[:2], strict=True):
        target.union(first, second)
        target.rebuild()
    for _ in range(4):
        assert counts(graph) == oracle.counts()
        if graph.row_count < 300:
            graph.run(rules, iterations=1)
            oracle.step(rules)
    for (first, its), (second, others) in itertools.combinations(ids, 2):
        assert graph.equal(first, second) == (oracle.find(its) == oracle.find(others))
    choices = graph._engine.choices(lambda head: 1)
    for id, its in ids:
        (size,) = choices.built([choices.class_of(id)], lambda head, sizes: 1 + sum(sizes))
        assert size == oracle.least_size(its)


def outcome(device, seed):
    graph = EGraph(device)
    terms, rules = random_problem(seed)
    ids = [graph.add(term) for term in [*terms, chain(7)]]
    stop = graph.run([*rules, *SHUFFLES], iterations=5, rows=20_000)
    choices = graph._engine.choices(lambda head: 1)
    return stop, counts(graph), choices.built(map(choices.class_of, ids), lambda *tree: tree)


@pytest.mark.gpu
def test_both_processors_give_the_same_results():
    for seed in range(30):
        assert outcome("cuda", seed) == outcome("cpu", seed)


def test_results_do_not_depend_on_the_order_of_threads(monkeypatch):
    expected = [outcome("cpu", seed) for seed in range(10)]
    run, rng = processors.Cpu._run, random.Random(0)

    def shuffled(self, number, start, stop, args):
        cuts = sorted({start, stop, *(rng.randrange(start, stop) for _ in range(6))})
        pieces = rng.sample(list(itertools.pairwise(cuts)), len(cuts) - 1)
        list(pool.map(lambda piece: run(self, number, *piece, args), pieces))

    monkeypatch.setattr(processors.Cpu, "_run", shuffled)
    monkeypatch.setattr(processors.Cpu, "max_lane_bits", 2)
    with ThreadPoolExecutor(3) as pool:
        assert [outcome("cpu", seed) for seed in range(10)] == expected


def test_the_kernels_assemble(assemble):
    for capability in (75, 90):
        assemble(nvptx.compile_ptx(kernels.write_kernels(True), capability).ptx, f"sm_{capability}")


@pytest.mark.gpu
def test_a_large_graph_moves_to_the_gpu_and_only_counters_come_back(monkeypatch):
    alkajit.to_device(np.zeros(1))
    graph = EGraph()
    graph.add(chain(10))
    graph.run(SHUFFLES, iterations=2)
    assert graph.device == "cpu"
    graph.run(SHUFFLES, iterations=5)
    assert graph.device == "cuda:0"
    download, sizes = processors.Cuda.download, []
    monkeypatch.setattr(
        processors.Cuda, "download", lambda self, data: sizes.append(data.size) or download(self, data)
    )
    graph.run(SHUFFLES)
    assert counts(graph) == closed_form(10)
    assert 0 < max(sizes) < 20


def test_unions_propagate_by_congruence(device):
    graph = EGraph(device)
    deep = [x, y]
    for _ in range(50):
        deep = [h(expr) for expr in deep]
    first, second, other = map(graph.add, [*deep, z])
    assert graph.add(deep[0]) == first
    assert not graph.equal(first, second)
    graph.union(graph.add(x), graph.add(y))
    assert graph.equal(first, second)
    assert not graph.equal(first, other)
    assert counts(graph) == (52, 53)
    graph.union(graph.add(h(x)), graph.add(x))
    assert counts(graph) == (2, 4)
    assert graph.extract(second) in (x, y)


def test_a_run_says_why_it_stopped(device):
    graph = EGraph(device)
    assert graph.run(SHUFFLES) is Stop.SATURATED
    root = graph.add(f(x, y))
    assert graph.run([]) is Stop.SATURATED
    assert graph.run(GROWTH, iterations=0) is Stop.ITERATIONS
    assert graph.run(GROWTH, iterations=3) is Stop.ITERATIONS
    assert counts(graph) == (9, 18)
    assert graph.run(GROWTH, rows=100) is Stop.ROWS
    assert counts(graph) == (23, 88)  # the next would leave 102
    assert graph.run(GROWTH, rows=0) is Stop.ROWS
    assert graph.extract(root) == f(x, y)


def test_sums_and_products_commute_and_can_associate(device):
    rules = [Rule(sp.sin(a) ** 2 + sp.cos(a) ** 2, 1), Rule(a * b + a * c, a * (b + c))]
    graph = EGraph(device)
    pair, apart = (
        graph.add(x * y + y * z),
        graph.add(sp.sin(x) ** 2 + y + z + sp.cos(x) ** 2 + sp.tan(x) ** 2),
    )
    graph.run(rules)
    assert graph.extract(pair) == y * (x + z)
    graph.run([*rules, *ASSOCIATIVITY])
    assert graph.extract(apart) == 1 + y + z + sp.tan(x) ** 2


@pytest.mark.slow
def test_expressions_survive_a_round_trip():
    table, many = sp.IndexedBase("A"), sp.symbols("k:300", cls=sp.Function)
    exprs = [
        2 * (x + y) * (y + z),
        sp.Piecewise((x, (x > 0) & (y < 1)), (1.0, y > 3), (1, True)),
        sp.Sum(table[x, 2] ** sp.pi, (x, 0, 5)),
        sp.Equivalent(x > 1, y > 0),
        sp.Derivative(f(x, y), x) + f(x) + t(x, y, z, x, y),
        sp.Symbol('"; call @exit'),
        sum(function(x, y) for function in many),
        sp.Integer(3),
    ]
    graph = EGraph("cpu")
    assert [graph.extract(graph.add(expr)) for expr in exprs] == exprs
    graph.run([Rule(function(a, b), a) for function in many])
    assert graph.extract(graph.add(exprs[-2])) == 300 * x


def test_a_graph_may_be_deep_and_huge_as_a_tree():
    expr = x
    for _ in range(1500):
        expr = sp.Expr.__new__(f, expr, expr)
    graph = EGraph("cpu")
    root = graph.add(expr)
    choices = graph._engine.choices(lambda head: 1)
    assert choices.built([choices.class_of(root)], lambda head, below: 1 + max(below, default=0)) == [1501]
    graph.run([Rule(f(a, a), a)])
    assert graph.extract(root) == x


@pytest.mark.slow
def test_a_form_too_deep_for_sympy_leaves_the_graph_usable():
    expr = x
    for _ in range(5000):
        expr = sp.sin(expr, evaluate=False)
    graph = EGraph("cpu")
    root = graph.add(expr)
    with pytest.raises(alkajit.UnsupportedError, match=r"nested too deep .* recursion limit of [\d,]+ calls"):
        graph.extract(root)
    graph.run([Rule(sp.sin(a), a)])
    assert graph.extract(root) == x


p, n = sp.Symbol("p", positive=True), sp.Symbol("n", integer=True)
r = sp.Symbol("r", real=True)


@pytest.mark.parametrize(
    ("when", "passing", "failing"),
    [
        (a > 0, [p, 2, sp.exp(r), r**2 + 1, sp.pi - 3], [x, r, r**2, 0, -p, sp.exp(x), x**2 + 1]),
        (sp.LessThan(0, a), [0, r**2], [r, -1]),
        ([sp.Ne(a, 0), True], [p, -1, sp.I, sp.atan(p)], [x, r, 0, sp.atan(n), sp.acos(n)]),
        (sp.Q.finite(a), [r, sp.log(p)], [x, sp.log(r), 1 / r]),
        (sp.Q.integer(a) & (a < 0), [-1, -(n**2) - 1], [n, -p, -sp.S.Half]),
        ([sp.Q.real(a), sp.Q.nonzero(a)], [-p], [sp.I, r]),
    ],
)
def test_a_guard_passes_only_known_facts(device, when, passing, failing):
    graph = EGraph(device)
    ids = [graph.add(h(value)) for value in passing + failing]
    graph.run([Rule(h(a), z, when=when)])
    assert [graph.extract(id) == z for id in ids] == [True] * len(passing) + [False] * len(failing)


def test_facts_reach_new_terms_and_follow_unions(device):
    graph = EGraph(device)
    derived, unknown, joined = map(graph.add, [g(r), g(x), h(3 * y + p)])
    graph.union(graph.add(y), graph.add(sp.cosh(r)))
    graph.run([Rule(g(a), h(a**2 + 2)), Rule(h(a), z, when=a > 0)])
    assert list(map(graph.extract, [derived, unknown, joined])) == [z, g(x), z]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Rule(f(a), f(b), name="lost"), alkajit.UnboundSymbolError, "'lost' uses b"),
        (lambda: Rule(f(a), a, when=c > 0), alkajit.UnboundSymbolError, "uses c"),
        (lambda: Rule(f(a), a, when=a > 1), ValueError, "a_ > 1"),
        (lambda: Rule(f(a), a, when=(a > 0) | (a < 0)), ValueError, "condition"),
        (lambda: Rule(f(a), a, when=lambda a: True), TypeError, "function"),
        (lambda: Rule("f(a)", a), TypeError, "lhs is of type str"),
        (lambda: Rule(f(sp.Wild("k", exclude=[x])), 0), NotImplementedError, "k in the rule"),
        (lambda: Rule(t(*sp.symbols("k:200")), 0, "wide"), ValueError, "'wide' is too large"),
        (lambda: Rule(f(sp.Wild("k", positive=True)), 0), NotImplementedError, "k in the rule"),
        (lambda: EGraph("tpu"), ValueError, "tpu"),
        (lambda: EGraph("cuda:99"), alkajit.DriverError, "GPU"),
    ],
)
def test_bad_rules_and_devices_are_refused(make, error, message):
    with pytest.raises(error, match=message) as caught:
        make()
    assert isinstance(caught.value, alkajit.AlkajitError)


def test_bad_calls_leave_the_graph_usable(device):
    graph = EGraph(device)
    root = graph.add(chain(4))
    for call, message in [
        (lambda: graph.union(root, 999), "no class id 999"),
        (lambda: graph.equal(-1, root), "no class id -1"),
        (lambda: graph.extract(x), "of type Symbol"),
        (lambda: graph.add(("x + 1",)), "of type tuple"),
        (lambda: graph.add(f(z, sp.Symbol("P", commutative=False))), "P does not commute"),
        (lambda: graph.run([(f(a), a)]), "of type tuple"),
        (lambda: graph.run(SHUFFLES, rows=-1), "rows=-1"),
        (lambda: graph.run(SHUFFLES, iterations=1.5), "iterations is of type float"),
        (lambda: copy.deepcopy(graph), "cannot be pickled or copied"),
    ]:
        with pytest.raises(alkajit.AlkajitError, match=message):
            call()
    graph.run(SHUFFLES)
    assert counts(graph) == closed_form(4)


@pytest.mark.slow
def test_a_runaway_rule_is_refused():
    graph = EGraph("cpu")
    for number in range(1000):
        graph.union(graph.add(h(0)), graph.add(h(number)))
    root, before = graph.add(t(h(0), h(0), h(0))), counts(graph)
    with pytest.raises(ValueError, match="'wide' matches one e-node"):
        graph.run([Rule(g(a), a), Rule(t(h(a), h(b), h(c)), h(0), "wide")])
    assert graph.run([Rule(t(a, b, c), x)], rows=before[1] + 1) == "saturated"
    assert graph.extract(root) == x


def test_running_out_of_ids_leaves_the_graph_usable(device, monkeypatch):
    graph = EGraph(device)
    root = graph.add(chain(7))
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "MAX_IDS", 2000)
        with pytest.raises(alkajit.OutOfMemoryError, match="has only 2,000"):
            graph.run(SHUFFLES)
        before = counts(graph)
        with pytest.raises(MemoryError, match="has only 2,000"):
            graph.add(t(*sp.symbols("k:2000")))
        assert counts(graph) == before
        assert graph.extract(root).free_symbols == set(LEAVES[:7])
    graph.run(SHUFFLES)
    assert counts(graph) == closed_form(7)


def test_running_out_of_memory_leaves_the_graph_usable(device, monkeypatch):
    graph = EGraph(device)
    graph.add(chain(8))
    with monkeypatch.context() as patch:
        kind, zeros = type(graph._engine.processor), type(graph._engine.processor).zeros
        patch.setattr(
            kind, "zeros", lambda self, size, dtype: zeros(self, size if size < 2**15 else 2**45, dtype)
        )
        with pytest.raises(alkajit.OutOfMemoryError, match="graph is as it was"):
            graph.run(SHUFFLES)
        assert 15 < graph.row_count < closed_form(8)[1]
    graph.run(SHUFFLES)
    assert counts(graph) == closed_form(8)
