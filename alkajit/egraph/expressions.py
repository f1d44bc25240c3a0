"""Converts SymPy expressions to e-graph terms and back. A head is a `Leaf`, or an expression's `func`."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy as sp

from alkajit.codegen.reducers import pairwise
from alkajit.errors import ArgumentTypeError, ArgumentValueError, UnsupportedError
from alkajit.frontend.reading.sympy_dag import described, parts_of
from alkajit.support import locks

# SymPy sorts and flattens the arguments of these. Here they are binary and commutative.
COMMUTATIVE = (sp.Add, sp.Mul, sp.Min, sp.Max, sp.And, sp.Or)
_MAX_FACTORS_KEPT = 16


class Leaf(NamedTuple):
    """The head of a SymPy atom."""

    type: type  # SymPy considers some atoms of different types equal
    expr: Any


class _Extracted(NamedTuple):
    """An extracted SymPy expression, with its factors, so that nested products can be built flat."""

    expr: Any
    factors: Sequence[Any]  # SymPy distributes a number over a sum, unless there is a third factor


def read_expression(name: str, value: Any) -> Any:
    # SymPy would evaluate text, also inside a tuple.
    if not isinstance(value, sp.Basic | numbers.Number):
        raise ArgumentTypeError(f"{name} is of type {type(value).__name__}", "Pass a SymPy expression.")
    return sp.sympify(value, strict=True)


def add_terms(root: Any, add: Callable[[Any, Sequence[int]], int], known: dict[int, tuple[Any, int]]) -> int:
    """Call `add` on each subexpression, bottom up, and return the root's id. `known` memoises by id()."""
    pending = [root]
    while pending:
        if id(expr := pending.pop()) in known:
            continue
        parts = parts_of(expr)
        if missing := [part for part in parts if id(part) not in known]:
            pending += [expr, *reversed(missing)]
            continue
        terms = [known[id(part)][1] for part in parts]
        if (not parts or expr.func is sp.Mul) and isinstance(expr, sp.Expr) and expr.is_commutative is False:
            raise ArgumentValueError(
                f"{described(expr)} does not commute",
                "Use plain symbols, and an undefined function as product.",
            )
        if not parts:
            term = add(Leaf(type(expr), expr), ())
        elif expr.func in COMMUTATIVE:  # in pairs, so that a long sum is not deep
            term = pairwise(lambda a, b: add(expr.func, (a, b)), terms)
        else:
            term = add(expr.func, terms)
        known[id(expr)] = expr, term
    return known[id(root)][1]


def to_sympy(head: Any, operands: Sequence[_Extracted]) -> _Extracted:
    """Build the SymPy expression of one extracted e-node, from those of its operands."""
    if isinstance(head, Leaf):
        return _Extracted(head.expr, [head.expr])
    args = [arg for operand in operands for arg in (operand.factors if head is sp.Mul else [operand.expr])]
    try:
        with locks.SYMPY:  # SymPy may evaluate constants
            expr = head(*args)
    except RecursionError:
        raise UnsupportedError(
            "the smallest form is nested too deep for SymPy to evaluate "
            f"within Python's recursion limit of {sys.getrecursionlimit():,} calls",
            "Put a symbol in place of an inner part, or raise the limit with sys.setrecursionlimit.",
        ) from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ArgumentValueError(
            f"SymPy refuses the smallest form of {getattr(head, '__name__', head)}: {error}",
            "Check the unions and the rules: they apply to bound variables and indices too.",
        ) from None
    return _Extracted(expr, args if head is sp.Mul and len(args) <= _MAX_FACTORS_KEPT else [expr])
