"""Converts SymPy expressions to a flat table of plain data, and back. docs/pickling.md specifies the rows."""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from types import MemberDescriptorType
from typing import Any

import mpmath
import sympy as sp
from sympy.codegen import ast, cfunctions, matrix_nodes, numpy_nodes, scipy_nodes
from sympy.codegen.abstract_nodes import List
from sympy.combinatorics import Permutation
from sympy.core.assumptions import assumptions
from sympy.core.function import Application, UndefinedFunction
from sympy.core.operations import AssocOp
from sympy.core.singleton import Singleton
from sympy.core.symbol import Str
from sympy.functions.elementary.piecewise import ExprCondPair
from sympy.functions.special.hyper import TupleArg
from sympy.logic import boolalg
from sympy.matrices import expressions as mx
from sympy.matrices.expressions import applyfunc, fourier
from sympy.matrices.expressions.matexpr import MatrixElement
from sympy.tensor.array.expressions import ArrayElement, ArraySymbol

from alkajit.errors import UnsupportedError
from alkajit.frontend.reading import sympy_internals as internals
from alkajit.frontend.reading.outputs import as_output
from alkajit.frontend.reading.sympy_dag import LOOPS

StoredRow = tuple[Any, ...]  # (tag, operands, *data), where the operands are the numbers of earlier rows
Facts = tuple[tuple[str, bool], ...]

# Rows name classes without their modules, so that SymPy may move them. Of two with one name, the first wins.
_MODULES = (sp, boolalg, mx, applyfunc, fourier, cfunctions, numpy_nodes, scipy_nodes, matrix_nodes)
_UNEXPORTED = (ExprCondPair, TupleArg, MatrixElement, ArrayElement, ArraySymbol, List, ast.NoneToken)
_SUBSCRIPTED = (sp.Indexed, MatrixElement, ArrayElement, ArraySymbol, sp.MatrixSymbol)
# Classes whose `args` are their entire state.
_DEFINED_BY_ARGS = (
    *(AssocOp, Application, sp.Pow, sp.Rel, sp.Tuple, sp.UnevaluatedExpr),
    *(*LOOPS, sp.Lambda, sp.Derivative, sp.Idx),
    *(sp.Interval, sp.Complement, sp.SymmetricDifference),
    *(sp.MatrixExpr, sp.Trace, sp.Determinant, mx.DotProduct, MatrixElement, ArrayElement),
)


@cache
def _sympy_class(name: str) -> Any:
    singleton = type(getattr(sp.S, name, None))  # such as Pi
    for kind in (*(vars(module).get(name) for module in _MODULES), *_UNEXPORTED, singleton):
        is_expression = isinstance(kind, type) and issubclass(kind, sp.Basic)
        if is_expression and kind.__name__ == name and str(kind.__module__).startswith("sympy."):
            return kind
    return None


def plain_text(text: str) -> str:
    """Intern a text as a plain `str`, so that a pickle's bytes do not depend on the identity of strings."""
    return sys.intern(str.__str__(text))


class TableWriter:
    """Flattens SymPy expressions to a table with one row per distinct node, whatever SymPy's cache holds."""

    def __init__(self, is_unshared: Callable[[sp.Basic], bool] = lambda expr: False) -> None:
        self.rows: list[StoredRow] = []
        self._is_unshared = is_unshared  # asked about each "node" row, to exempt it from sharing
        self._by_id: dict[int, int] = {}
        self._keepalive: list[Any] = []  # so that no id() is used again
        self._by_content: dict[object, int] = {}
        self._facts: dict[Facts, Facts] = {}
        self._twins: dict[tuple[str, Facts], dict[object, int]] = {}
        self._stand_ins: dict[sp.Basic, int] = {}

    def add(self, root: Any) -> int:
        """Add an expression or a class, with its operands, and return its row's number."""
        known = self._by_id
        pending: list[tuple[Any, StoredRow | None]] = [(root, None)]
        while pending:
            item, description = pending.pop()
            if id(item) in known:
                continue
            if description is None:
                description = self._describe(item)
                pending += [(item, description), *((part, None) for part in reversed(description[1]))]
                continue
            tag, parts, *data = description
            row = (tag, tuple(known[id(part)] for part in parts), *data)
            is_unique = tag == "object" or (tag == "node" and self._is_unshared(item))
            number = self._by_content.setdefault(id(item) if is_unique else row, len(self.rows))
            if number == len(self.rows):
                self.rows.append(row)
            known[id(item)] = number
            self._keepalive.append(item)
        return known[id(root)]

    def _describe(self, item: Any) -> StoredRow:
        """Return the row for an expression or a class, with its operands as objects, not yet row numbers."""
        if isinstance(item, type):
            return self._describe_class(item)
        if isinstance(item, sp.Rational):
            return "rational", (), int(item.p), int(item.q)
        if isinstance(item, sp.Float):
            negative, mantissa, exponent, _ = map(int, internals.as_constant(item))
            return "float", (), -mantissa if negative else mantissa, exponent, internals.precision_bits(item)
        if isinstance(item, Str):
            return "text", (), plain_text(item.name)
        if isinstance(item, sp.IndexedBase):
            return "indexed base", item.args, self._shared(item.assumptions0)
        if isinstance(item, sp.DeferredVector):
            return "deferred vector", (), plain_text(item.name), self._shared(item.assumptions0)
        if type(item) is sp.Symbol:
            return "symbol", (), plain_text(item.name), self._shared(item.assumptions0)
        if type(item) is sp.Dummy:
            return "dummy", (), plain_text(item.name), self._shared(item.assumptions0), int(item.dummy_index)
        if _is_symbol_like(item):
            # It counts only by its identity and its assumptions, and few of these can be pickled.
            index = self._stand_ins.setdefault(item, -1 - len(self._stand_ins))
            name = plain_text(str(getattr(item, "name", item)))
            return "dummy", (), name, self._shared(assumptions(item)), index
        if isinstance(item, sp.MatrixBase | sp.NDimArray):
            entries, shape = as_output(item)
            return "matrix" if isinstance(item, sp.MatrixBase) else "array", entries, *(shape or ())
        if isinstance(item, sp.Poly):
            terms = sorted(item.as_dict().items())
            powers = (tuple(map(int, monomial)) for monomial, _ in terms)
            return "polynomial", [*(coefficient for _, coefficient in terms), *item.gens], *powers
        if isinstance(item, Permutation):
            return "permutation", (), *map(int, item.array_form)
        parts = () if isinstance(type(item), Singleton) else getattr(item, "args", ())
        is_rebuildable = parts or isinstance(item, _DEFINED_BY_ARGS) or _is_found_by_name(type(item))
        if is_rebuildable and all(isinstance(part, sp.Basic) for part in parts):
            return "node", [type(item), *parts]
        return "object", (), item

    def _describe_class(self, kind: Any) -> StoredRow:
        if isinstance(kind, UndefinedFunction):
            assumed, implementation = internals.function_key(kind)
            name, facts = plain_text(kind.__name__), self._shared(assumed)
            twins = self._twins.setdefault((name, facts), {})
            # SymPy may call two of them equal although they are implemented differently.
            return "function", (), name, facts, twins.setdefault((kind, implementation), len(twins))
        return ("class", (), plain_text(kind.__name__)) if _is_found_by_name(kind) else ("object", (), kind)

    def _shared(self, known: dict[str, Any]) -> Facts:
        pairs = ((plain_text(fact), holds) for fact, holds in known.items() if type(holds) is bool)
        facts = tuple(sorted(pairs))
        return self._facts.setdefault(facts, facts)


def _is_found_by_name(kind: type) -> bool:
    return _sympy_class(kind.__name__) is kind


def _is_symbol_like(expr: Any) -> bool:
    """Whether the expression acts as a symbol: a coordinate, a unit or an instance of a Symbol subclass."""
    is_atom = getattr(expr, "is_symbol", False) or (isinstance(expr, sp.AtomicExpr) and expr.args)
    return bool(is_atom) and not isinstance(expr, _SUBSCRIPTED)


def read_table(rows: Iterable[StoredRow]) -> dict[int, Any]:
    """Rebuild the object of each row, keyed by the row's number."""
    items: dict[int, Any] = {}
    for number, (tag, operands, *data) in enumerate(rows):
        if tag not in _READERS:
            raise ValueError(f"row {number} has the unknown tag {tag!r}")
        if not all(operand in items for operand in operands):
            raise ValueError(f"row {number} has an operand that is not an earlier row")
        parts = [items[operand] for operand in operands]
        # SymPy's constructors would evaluate text.
        if not all(isinstance(part, sp.Basic) for part in parts[tag == "node" :]):
            raise TypeError(f"row {number} has an operand that is not an expression")
        items[number] = item = _READERS[tag](parts, *data)
        hash(item)  # SymPy caches it, so hashing a parent never recurses
    return items


def _class(name: str) -> Any:
    if (kind := _sympy_class(name)) is None:
        raise UnsupportedError(
            f"the stored function uses {name}, which SymPy {sp.__version__} lacks",
            "Load it with a SymPy as new as the one that stored it.",
        )
    return kind


def _node(parts: Sequence[Any]) -> sp.Basic:
    kind, *args = parts
    if not (isinstance(kind, type) and issubclass(kind, sp.Basic)):
        raise TypeError("a node's first operand is not a class of expressions")
    if isinstance(kind, Singleton) or issubclass(kind, ast.Token):
        return kind(*args)
    is_computed_entry = issubclass(kind, sp.Indexed) and not isinstance(args[0], sp.IndexedBase)
    if is_computed_entry or issubclass(kind, _DEFINED_BY_ARGS):
        return _bare_node(kind, args)
    node = kind(*args, evaluate=False) if issubclass(kind, sp.FiniteSet | sp.Contains) else kind(*args)
    is_as_stored = (not internals.stored_args(node) or list(node.args) == args) and type(node) is kind
    return node if is_as_stored else _bare_node(kind, args)


def _bare_node(kind: Any, args: Sequence[sp.Basic]) -> sp.Basic:
    """Build a node without its constructor, which sorts and flattens even with evaluate=False."""
    # A constructor also searches SymPy's cache, which compares the node with its original as a tree.
    node = sp.Basic.__new__(kind, *args)
    if isinstance(kind.is_commutative, MemberDescriptorType):
        node.is_commutative = all(map(_commutes, args))
    if issubclass(kind, Application):
        node.nargs = _arities(kind)
    internals.restore_operand_set(node, args)
    return node


def _commutes(expr: sp.Basic) -> bool:
    # Other classes would compute it by recursion.
    return not expr.is_Matrix and (not isinstance(expr, sp.Symbol | AssocOp | sp.Pow) or expr.is_commutative)


@lru_cache(maxsize=256)
def _arities(kind: Any) -> sp.Set:
    return kind.nargs


def _assumed(facts: Facts) -> dict[str, bool]:
    return {fact: bool(holds) for fact, holds in facts}


def _float(parts: object, mantissa: int, exponent: int, precision: int) -> sp.Float:
    value = mpmath.ldexp(*_integers(mantissa, exponent))  # exact, whatever mpmath's precision
    return sp.Float(value or 0, precision=operator.index(precision))  # mpmath's zero would become an Integer


def _function(parts: object, name: str, facts: Facts, twin: int) -> Any:
    return sp.Function(name, **_assumed(facts), **({"_twin": twin} if twin else {}))


def _matrix(entries: Sequence[sp.Basic], *shape: int) -> sp.Basic:
    rows, columns = _integers(*shape)
    # Given as a list, entries that are matrices would be spread out.
    return sp.ImmutableDenseMatrix(rows, columns, lambda i, j: entries[int(i) * columns + int(j)])


def _polynomial(parts: Sequence[sp.Basic], *powers: Sequence[int]) -> sp.Poly:
    terms = {_integers(*monomial): part for monomial, part in zip(powers, parts, strict=False)}
    return sp.Poly.from_dict(terms, *parts[len(powers) :], domain=sp.EXRAW)  # keeps coefficients as they are


def _integers(*values: int) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


_READERS: dict[str, Callable[..., Any]] = {
    "rational": lambda _, p, q: sp.Rational(*_integers(p, q)),
    "float": _float,
    "text": lambda _, text: Str(text),
    "symbol": lambda _, name, facts: sp.Symbol(name, **_assumed(facts)),
    "dummy": lambda _, name, facts, index: sp.Dummy(name, index, **_assumed(facts)),
    "deferred vector": lambda _, name, facts: sp.DeferredVector(name, **_assumed(facts)),
    "indexed base": lambda parts, facts: sp.IndexedBase(*parts, **_assumed(facts)),
    "matrix": _matrix,
    "array": lambda entries, *shape: sp.ImmutableDenseNDimArray(entries, _integers(*shape)),
    "polynomial": _polynomial,
    "permutation": lambda _, *images: Permutation(list(_integers(*images))),
    "class": lambda _, name: _class(name),
    "function": _function,
    "node": _node,
    "object": lambda _, item: item,
}
