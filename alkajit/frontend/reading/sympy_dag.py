"""Equality, free symbols, substitution and printing on expression DAGs, which SymPy would walk as trees."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from alkajit.support import lazy, locks
from .sympy_internals import float_key, stored_args

# For `isinstance` alone: their package is slow to import.
ArrayElement = lazy.class_in("sympy.tensor.array.expressions", "ArrayElement")
ArraySymbol = lazy.class_in("sympy.tensor.array.expressions", "ArraySymbol")
ARITHMETIC = frozenset({sp.Add, sp.Mul, sp.Pow})  # most nodes are these, which no special case concerns
LEAVES = frozenset({sp.Symbol, sp.Float, sp.Rational, sp.Integer, type(sp.S.NegativeOne), type(sp.S.Half)})
LOOPS = (sp.Sum, sp.Product)
VARIABLES = (sp.Symbol, sp.MatrixSymbol)
# The definition of an undefined function may hold any of the others.
_HOST_CHECKED = (*LOOPS, sp.Indexed, MatrixElement, ArrayElement, sp.core.function.AppliedUndef)
_ARRAYS = (sp.MatrixBase, sp.NDimArray, np.ndarray)
_PLAIN = ARITHMETIC | LEAVES
_MAX_SMALL_DEPTH = 60
_MAX_SMALL_NODES = 2000
_MAX_DESCRIPTION_LENGTH = 100


class Summary(NamedTuple):
    """The memoised properties of one subexpression."""

    identity: int  # the same for equal expressions
    symbols: int  # `free`, shifted right by `shift`
    bounds: int  # the bits of the free symbols that set a loop's trip count
    needs_host_check: bool  # whether it may hold an index or a trip count, which each call checks
    shift: int = 0  # so that n symbols do not take n**2 bits

    @property
    def free(self) -> int:
        """The bit set of the symbols that the value may depend on."""
        return self.symbols << self.shift


# Makes a summary of a tuple of all five fields, twice as fast as `Summary` does.
_new_summary: Callable[[tuple[Any, ...]], Summary] = functools.partial(tuple.__new__, Summary)
_identity = operator.itemgetter(0)
_RESUME = object()


class Structure:
    """Value numbering and free-symbol analysis of expressions: `structure[expr]` is a `Summary`."""

    def __init__(self) -> None:
        self.definitions: dict[sp.Basic, sp.Basic] = {}  # the assignments that `cse` made
        self.constants: dict[int, Any] = {}  # SymPy's values of constant expressions, by id()
        self.deferred: list[sp.Symbol] = []  # arguments, to be summarised before anything else is
        self._summaries: dict[int, Summary] = {}  # by id()
        self._keepalive: list[Any] = []  # so that no id() is used again
        self._distinct: dict[object, Summary] = {}  # by class and operands
        self._identities = itertools.count()  # atomic, as two threads may lower one formula
        self._bits: dict[sp.Basic, int] = {}

    @property
    def size(self) -> int:
        """The number of expressions that it has summarised."""
        return len(self._summaries)

    def copy(self) -> "Structure":
        """The same summaries. Those that either then adds are unknown to the other."""
        # Another thread may be adding to them, so each part is copied before those that it relies on.
        other, parts = Structure(), vars(self).items()
        vars(other).update(
            {name: part.copy() if type(part) in (dict, list) else part for name, part in parts}
        )
        return other

    def bit(self, symbol: sp.Basic) -> int:
        return 1 << self._bits.setdefault(symbol, len(self._bits))

    def knows(self, symbol: sp.Basic) -> bool:
        return symbol in self._bits or symbol in self.definitions or symbol in self.deferred

    def resolved(self, expr: Any) -> Any:
        """Follow `cse` assignments and `Idx` labels to the expression that they stand for."""
        while True:
            if isinstance(expr, sp.Idx):
                expr = expr.label
            elif self.definitions and isinstance(expr, VARIABLES) and expr in self.definitions:
                expr = self.definitions[expr]
            else:
                return expr

    def __getitem__(self, root: Any) -> Summary:
        known = self._summaries
        if summary := known.get(id(root)):
            return summary
        pending, is_literal = [root, *reversed(self.deferred)], not self.definitions
        self.deferred = []
        waiting: list[tuple[Any, Sequence[Any] | None]] = []  # each goes on at a `_RESUME` in `pending`
        while pending:
            if (expr := pending.pop()) is _RESUME:
                expr, parts = waiting.pop()
                known[id(expr)] = self[self.resolved(expr)] if parts is None else self._summarise(expr, parts)
            elif id(expr) not in known:
                self._keepalive.append(expr)
                is_plain = is_literal and type(expr) in _PLAIN
                if not is_plain and (meaning := self.resolved(expr)) is not expr:
                    waiting.append((expr, None))
                    pending += _RESUME, meaning
                elif parts := expr.args if is_plain else parts_of(expr):
                    waiting.append((expr, parts))
                    pending += _RESUME, *parts
                else:
                    known[id(expr)] = self._summarise(expr, ())
        return known[id(root)]

    def _summarise(self, expr: Any, parts: Sequence[Any]) -> Summary:
        known, is_plain = self._summaries, type(expr) in _PLAIN
        if not is_plain and isinstance(expr, sp.Poly):
            for part in (parts := expr.args):
                self[part]
        if parts:
            summaries = [known[id(part)] for part in parts]
            key = type(expr), *map(_identity, summaries)
        else:
            summaries, key = [], (type(expr), float_key(expr) if type(expr) is sp.Float else expr)
        if summary := self._distinct.get(key):
            return summary
        free = in_bounds = shift = 0
        needs_host_check = not is_plain and isinstance(expr, _HOST_CHECKED)
        for _, symbols, bounds, is_checked, offset in summaries:
            free |= symbols << offset
            if is_checked:  # as any loop is
                needs_host_check, in_bounds = True, in_bounds | bounds
        if not parts and isinstance(expr, VARIABLES):
            free, shift = 1, self._bits.setdefault(expr, len(self._bits))
        elif needs_host_check and isinstance(expr, LOOPS):
            free = summaries[0].free
            for variable, *limits in parts[1:]:
                free &= ~self[variable].free
                for limit in limits:
                    free |= self[limit].free
                    in_bounds |= self[limit].free
        summary = _new_summary((next(self._identities), free, in_bounds & free, needs_host_check, shift))
        return self._distinct.setdefault(key, summary)


def is_small(expr: Any, nodes: int = _MAX_SMALL_NODES) -> bool:
    """Whether SymPy, which recurses over the tree, can safely print, query or evaluate the expression."""
    return small_tree(expr, nodes) is not None


def small_tree(expr: Any, nodes: int = _MAX_SMALL_NODES) -> list[Any] | None:
    """List the expression's nodes as a tree, breadth first. None if it is too large or too deep."""
    tree, level = [], [expr]
    for _ in range(_MAX_SMALL_DEPTH):
        tree += level
        below: list[Any] = []
        room = nodes - len(tree)
        for item in level:
            if type(item) in _PLAIN:
                below += item.args
            elif isinstance(item, _ARRAYS):
                if len(below) + np.prod(item.shape) > room:
                    return None
                below += (item[index] for index in np.ndindex(*map(int, item.shape)))
            elif isinstance(item, sp.Basic):
                below += parts_of(item)
            elif isinstance(item, Mapping):
                below += item.items()
            else:
                below += item if isinstance(item, list | tuple) else parts_of(item)
            if len(below) > room:
                return None
        if not (level := below):
            return tree
    return None


def printed(expr: Any, nodes: int = _MAX_SMALL_NODES) -> str | None:
    """Return `str(expr)`, or None if the expression is too large to print."""
    if (tree := small_tree(expr, nodes)) is None:
        return None
    try:
        with locks.SYMPY:  # to order the terms of a sum, SymPy evaluates their constant factors
            return sp.sstr(expr, order="none") if any(map(may_take_for_ever, tree)) else str(expr)
    except (ArithmeticError, RecursionError, ValueError):  # such as for an integer of thousands of digits
        return None


def may_take_for_ever(expr: Any) -> bool:
    """Whether evaluating this constant may never finish, as for 9**9**9**9 or a Sum without free symbols."""
    is_nested = isinstance(expr, (*LOOPS, sp.Pow, sp.Function)) and any(part.args for part in expr.args)
    return is_nested and bool(expr.is_number)


def described(expr: sp.Basic) -> str:
    """Return a short text of the expression for an error message."""
    text = printed(expr)
    return text if text and len(text) <= _MAX_DESCRIPTION_LENGTH else f"{type(expr).__name__}(...)"


def placeholder(name: str) -> sp.Dummy:
    """Make a variable distinct from the user's. A fresh Dummy could equal one pickled by a forked process."""
    return sp.Dummy(name, dummy_index=0)


def renamed(root: sp.Basic, names: Mapping[sp.Basic, sp.Basic]) -> sp.Basic:
    """Replace symbols as `root.xreplace(names)` does, but without evaluating any node again."""
    done: dict[int, Any] = {}
    pending = [root] if names else []
    while pending:
        expr = pending.pop()
        if id(expr) in done:
            continue
        parts = parts_of(expr)
        if missing := [part for part in parts if id(part) not in done]:
            pending += [expr, *missing]
        elif isinstance(expr, sp.Poly):
            done[id(expr)] = _renamed_poly(expr, names)
        elif all(done[id(part)] is part for part in parts):
            done[id(expr)] = names.get(expr, expr) if isinstance(expr, VARIABLES) else expr
        else:
            done[id(expr)] = _with_parts(expr, [done[id(part)] for part in parts])
    return done.get(id(root), root)


def _renamed_poly(poly: sp.Poly, names: Mapping[sp.Basic, sp.Basic]) -> sp.Poly:
    terms = {powers: renamed(coefficient, names) for powers, coefficient in poly.as_dict().items()}
    generators = [renamed(generator, names) for generator in poly.gens]
    return type(poly).from_dict(terms, *generators, domain=sp.EXRAW)  # keeps coefficients as they are


def _with_parts(expr: sp.Basic, parts: list[Any]) -> sp.Basic:
    if isinstance(expr, sp.Add | sp.Mul | sp.Pow | sp.Function):
        with contextlib.suppress(TypeError):  # a few functions, such as logaddexp, lack the option
            return expr.func(*parts, evaluate=False)
    return expr.func(*parts)


def parts_of(expr: Any) -> Sequence[Any]:
    """Return a node's operands, as the same objects at every call. Variables and a `Poly` count as leaves."""
    parts: Sequence[Any] = stored_args(expr)
    if type(expr) is sp.Equivalent and type(parts[0]) is sp.FiniteSet:  # it keeps them in one set
        parts = parts[0].args
    return () if parts and isinstance(expr, VARIABLES) else parts
