"""The public `EGraph` and `Rule`, which run the engine on SymPy expressions."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import sympy as sp

from alkajit.errors import ArgumentTypeError, ArgumentValueError, UnboundSymbolError, UnsupportedError
from alkajit.frontend.reading.sympy_dag import described, is_small, parts_of
from alkajit.runtime.options import read_device
from alkajit.runtime.values import read_integer
from alkajit.support import locks
from alkajit.support.compile_status import compile_status
from .bytecode import Rewrite, assemble
from .choices import Choices
from .engine import Engine
from .expressions import COMMUTATIVE, Leaf, add_terms, read_expression, to_sympy
from .guards import deductions, facts_of, read_guards
from .keys import SymbolTable
from .snapshot import Stop

_SMALL_CONSTANT = 50  # in nodes. The facts of larger ones are deduced from their parts.


class Rule:
    """A rewrite rule: wherever `lhs` matches, `rhs` is equal to it.

    Args:
        lhs, rhs: SymPy expressions, whose variables are `Wild` symbols.
        name: What error messages call the rule.
        when: What must be known of the variables, such as `(a > 0) & Ne(b, 0)` or `Q.integer(n)`.
    """

    def __init__(self, lhs: Any, rhs: Any, name: str | None = None, when: Any = None) -> None:
        self.lhs, self.rhs, self.when = read_expression("lhs", lhs), read_expression("rhs", rhs), when
        self.name = f"{described(self.lhs)} -> {described(self.rhs)}" if name is None else str(name)
        self._terms: dict[tuple[Any, tuple[int, ...]], int] = {}
        left = add_terms(self.lhs, self._add, {})
        bound = {head.expr: term for (head, _), term in self._terms.items() if _is_variable(head)}
        right = add_terms(self.rhs, self._add, {})
        guards: dict[int, int] = {}
        used = [(head.expr, 0) for head, _ in self._terms if _is_variable(head)]
        for variable, facts in [*used, *read_guards(when)]:
            if variable not in bound:
                raise UnboundSymbolError(
                    f"the rule {self.name!r} uses {variable.name}, which its left side does not bind",
                    "Use each Wild on the left, with evaluate=False if SymPy would cancel it there.",
                )
            if facts:
                guards[bound[variable]] = guards.get(bound[variable], 0) | facts
        terms = [(None if _is_variable(head) else head, args) for head, args in self._terms]
        self._rewrite = Rewrite(self.name, terms, left, right, guards)
        assemble([self._rewrite], SymbolTable(COMMUTATIVE.__contains__))  # refuses a rule that is too large

    def __repr__(self) -> str:
        return f"<alkajit.egraph.Rule {self.name}>"

    def _add(self, head: Any, args: Sequence[int]) -> int:
        if isinstance(head, Leaf) and _has_conditions(head.expr):
            raise UnsupportedError(
                f"{head.expr.name} in the rule {self.name!r} is a WildFunction, or has conditions",
                "Use a plain Wild, and give the rule's conditions as `when`.",
            )
        return self._terms.setdefault((head, tuple(args)), len(self._terms))


class EGraph:
    """An e-graph of SymPy expressions. Counts and extracted expressions are the same on every device.

    Args:
        device: "auto" starts on the CPU, and moves to a GPU once the graph is large enough. "cpu", "cuda"
            and "cuda:N" force a device.
    """

    def __init__(self, device: str = "auto") -> None:
        self._engine = Engine(read_device(device), COMMUTATIVE.__contains__)
        self._lock = threading.RLock()
        self._ids: set[int] = set()
        self._unanalysed: dict[int, Any] = {}  # expressions whose facts no guard has needed yet, by handle
        self._ranking: Choices | None = None

    def add(self, expr: Any) -> int:
        """Add an expression, and return its class's id. A class may have several ids: compare by `equal`."""
        known: dict[int, tuple[Any, int]] = {}
        with self._lock, self._engine.all_or_nothing():
            self._ids.add(handle := add_terms(read_expression("expr", expr), self._engine.add, known))
            self._unanalysed |= {term: part for part, term in known.values()}
            return handle

    def union(self, first: int, second: int) -> None:
        """Merge two classes."""
        with self._lock:
            self._engine.union(self._read_id(first), self._read_id(second))

    def rebuild(self) -> None:
        """Merge the classes that the unions make congruent. Reading the graph does so too."""
        with self._lock:
            self._engine.rebuilt()

    def equal(self, first: int, second: int) -> bool:
        """Whether the two ids belong to the same class."""
        with self._lock:
            return self._engine.are_equal(self._read_id(first), self._read_id(second))

    def run(self, rules: Iterable[Rule], iterations: int = 100, rows: int = 1_000_000) -> Stop:
        """Apply all rules to all matches until saturation or a budget, and return why the run stopped.

        An iteration that would leave more than `rows` e-nodes is undone.
        """
        rewrites = _read_rules(rules)
        budgets = _read_budget("iterations", iterations), _read_budget("rows", rows)
        with self._lock, compile_status("searching the e-graph"):
            if any(rewrite.guards for rewrite in rewrites):
                with locks.SYMPY:  # SymPy evaluates constants to tell their signs
                    rewrites += self._deductions(rewrites)
            return self._engine.run(rewrites, *budgets)

    def extract(self, id: int) -> Any:
        """Return the smallest expression in the class, counting its e-nodes as a tree."""
        with self._lock:
            handle = self._read_id(id)
            if not self._ranking or self._ranking.snapshot is not self._engine.rebuilt():
                self._ranking = self._engine.choices(lambda head: 1)
            return self._ranking.built([self._ranking.class_of(handle)], to_sympy)[0].expr

    @property
    def class_count(self) -> int:
        """The number of e-classes."""
        with self._lock:
            snapshot = self._engine.rebuilt()
            return snapshot.n_classes - snapshot.n_pairs

    @property
    def row_count(self) -> int:
        """The number of e-nodes: distinct operations on classes, and leaves."""
        with self._lock:
            return self._engine.rebuilt().n_visible_enodes

    @property
    def device(self) -> str:
        """The device that holds the graph now: "cpu" or "cuda:N"."""
        return self._engine.processor.name

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentTypeError(
            "an EGraph cannot be pickled or copied", "Store the expressions and the rules."
        )

    def _read_id(self, value: Any) -> int:
        if (id := read_integer("a class id", value)) not in self._ids:
            raise ArgumentValueError(
                f"this e-graph has no class id {id}", "Use an id that its `add` returned."
            )
        return id

    def _deductions(self, rewrites: Sequence[Rewrite]) -> list[Rewrite]:
        """Record the facts of newly added leaves and constants, and return the rules that propagate facts."""
        for handle, expr in self._unanalysed.items():
            if not parts_of(expr) or (is_small(expr, _SMALL_CONSTANT) and getattr(expr, "is_number", False)):
                self._engine.add_facts(handle, facts_of(expr))
        self._unanalysed.clear()
        operators = [(head, arity) for head, arity in self._engine.symbols.heads.values() if arity]
        in_rules = [(head, len(args)) for rule in rewrites for head, args in rule.terms if head is not None]
        return [rule for operator in dict.fromkeys(operators + in_rules) for rule in deductions(*operator)]


def _is_variable(head: Any) -> bool:
    return isinstance(head, Leaf) and isinstance(head.expr, sp.Wild)


def _has_conditions(atom: Any) -> bool:
    if isinstance(atom, sp.Wild):
        return bool(atom.exclude or atom.properties or atom.assumptions0.keys() - {"commutative"})
    return isinstance(atom, sp.WildFunction)


def _read_rules(rules: Any) -> list[Rewrite]:
    listed = list(rules) if isinstance(rules, Iterable) else [rules]
    for rule in listed:
        if not isinstance(rule, Rule):
            raise ArgumentTypeError(
                f"a rule is of type {type(rule).__name__}", "Pass a list of Rule objects."
            )
    return [rule._rewrite for rule in listed]


def _read_budget(name: str, value: Any) -> int:
    if (budget := read_integer(name, value)) < 0:
        raise ArgumentValueError(f"{name}={budget} is negative", "Pass 0 or more.")
    return budget


def _associativity(head: Any) -> Rule:
    a, b, c = map(sp.Wild, "abc")
    left = head(a, head(b, c, evaluate=False), evaluate=False)
    right = head(head(a, b, evaluate=False), c, evaluate=False)
    return Rule(left, right, f"associativity of {head.__name__}")


ASSOCIATIVITY = _associativity(sp.Add), _associativity(sp.Mul)
