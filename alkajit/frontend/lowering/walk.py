"""One memoised walk over SymPy expressions, which runs the rules.

Real models are graphs with far fewer nodes than they have as trees, so nothing here may hash,
compare, print or query a compound expression: SymPy does all of these by recursion over the tree.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from types import GeneratorType
from typing import TYPE_CHECKING, Any

import sympy as sp

from alkajit.errors import UnsupportedError
from alkajit.frontend.functions.complex_numbers import Complex
from alkajit.frontend.functions.values import Truth, Value
from alkajit.frontend.reading.custom_functions import CustomFunctions, overload
from alkajit.frontend.reading.size import check_matrix
from alkajit.frontend.reading.sympy_dag import ARITHMETIC, LOOPS, Summary, small_tree
from alkajit.frontend.reading.sympy_internals import as_constant
from alkajit.ir import Constant, Kind
from alkajit.support import lazy
from . import conditions, scalars
from .context import Context, Known, NeedsComplex, Place, Steps, each
from .polynomials import rules as polynomials
from .refusals import refusal

if TYPE_CHECKING:
    from . import constant_eval, other_rules
else:
    constant_eval = lazy.module(".constant_eval", __package__)
    other_rules = lazy.module(".other_rules", __package__)

_RULES = scalars.RULES | polynomials.RULES | conditions.RULES
# Equal loops are lowered once, as the builder cannot merge them: each has its own counter.
_LOOPS = frozenset(LOOPS)
_MERGED = _LOOPS | ARITHMETIC  # a large model holds many copies of its sums and products
_NONFINITE = {type(sp.oo): math.inf, type(-sp.oo): -math.inf, type(sp.nan): math.nan, type(sp.zoo): math.nan}


class Walk:
    """The driver that runs the rules' generators on an explicit stack, and memoises their values."""

    def __init__(self, context: Context, custom: CustomFunctions, merges_copies: bool = True) -> None:
        self._merges_copies = merges_copies
        self._context = context
        self._custom = custom

    def values(self, exprs: Sequence[sp.Basic]) -> list[Value]:
        structure, keep = self._context.structure, self._context.keepalive.append
        merged = _MERGED if self._merges_copies else _LOOPS
        # Each rule that waits, and the two entries to fill: the one that it will read, and the shared one.
        frames: list[tuple[Steps[Any], Known, int, Known, int]] = []
        last_place = Place(self._context.root)
        last_known = last_place.known  # slow to find, and most expressions share one place
        steps: Steps[Any] = each(exprs, last_place)
        value: Any = None
        while True:
            try:
                expr, place = steps.send(value)
            except StopIteration as finished:
                if not frames:
                    return list(finished.value)
                steps, known, number, shared, key = frames.pop()
                known[number] = shared[key] = value = finished.value
                continue
            keep(expr)
            if place is not last_place:
                last_place, last_known = place, place.known
            known = shared = last_known
            number = key = id(expr)
            if place.scope.parent or place.guard:
                place = _outermost(structure[expr], place)
                shared = place.known
            if type(expr) in merged:
                key = ~structure[expr].identity  # negative, and so no id()
                if type(expr) in _LOOPS:
                    shared = Place(place.scope, guard=place.guard, is_complex=place.is_complex).known
            if key in shared:
                if (value := shared[key]) is None:
                    raise _circular(expr)
                known[number] = value
            elif isinstance(started := self._start(expr, place), GeneratorType):
                frames.append((steps, known, number, shared, key))
                steps, value, shared[key] = started, None, None
            else:
                known[number] = shared[key] = value = started

    def _start(self, expr: Any, place: Place) -> Any:
        """Return the value of a leaf, or the steps that lower any other expression."""
        context, inputs, kind = self._context, self._context.inputs, type(expr)
        if kind in ARITHMETIC and not self._custom.has_names:
            return _RULES[kind](context, expr, place)
        if kind is sp.Symbol and not context.structure.definitions:
            return self._symbol(expr, place)
        if kind is sp.Float and kind not in inputs.types:
            return context.constant(as_constant(expr))
        if isinstance(expr, sp.Rational):
            return context.constant(Constant.ratio(expr.p, expr.q))
        if (meaning := context.structure.resolved(expr)) is not expr:
            return _same_as(meaning, place)
        if isinstance(expr, sp.Symbol):
            return self._symbol(expr, place)
        may_be_argument = kind in inputs.types and place.scope is context.root and not expr.is_Matrix
        if may_be_argument and (argument := inputs.find(expr)) is not None:
            return inputs.number(argument)
        if definition := self._custom.lookup(expr):
            return self._inline(expr, definition, place)
        if rule := _RULES.get(kind):
            return rule(context, expr, place)
        if (constant := self._constant(expr)) is not None:
            return constant
        return self._start_other(expr, place)

    def _start_other(self, expr: Any, place: Place) -> Value | Steps[Any]:
        context, rule = self._context, other_rules.RULES.get(type(expr))
        # No kernel is needed for such a constant as zeta(3), and it may be complex.
        may_be_constant = not rule or type(expr) in other_rules.SPECIAL_TYPES
        is_call = may_be_constant and isinstance(expr, sp.Function | sp.RootOf)
        if is_call and not context.structure[expr].free and (value := self._evaluated(expr)) is not None:
            return _same_as(value, place)
        if type(expr) in other_rules.COSTLY_MATRIX_OPS:
            check_matrix(expr, context.structure)
        if rule:
            return rule(context, expr, place)
        if expr.is_symbol:  # such as a coordinate
            return context.inputs.number(context.inputs.require(expr))
        raise refusal(expr)

    def _evaluated(self, constant: sp.Basic) -> Any:
        """Evaluate a constant by SymPy, memoised. None if it uses a custom function, which SymPy ignores."""
        known = self._context.structure.constants
        if id(constant) not in known:
            parts = [part for part in small_tree(constant) or () if isinstance(part, sp.Basic)]
            known[id(constant)] = (
                None if any(map(self._custom.lookup, parts)) else constant_eval.evaluated(constant)
            )
        return known[id(constant)]

    def _symbol(self, symbol: sp.Symbol, place: Place) -> Value:
        inputs = self._context.inputs
        if place.scope.bindings and symbol in place.scope.bindings:
            return place.scope.bindings[symbol]
        if (argument := inputs.find(symbol)) is not None:
            return inputs.number(argument)
        # A DeferredVector's entries are plain symbols with names such as X[2].
        if match := re.fullmatch(r"(.+)\[([0-9]{1,15})\]", symbol.name):
            argument = inputs.find(sp.DeferredVector(match[1]))
            if argument is not None:
                inputs.use(argument, (None,))
                return inputs.entry(argument, (int(match[2]),), place.is_always_reached)
        return inputs.number(inputs.require(symbol))

    def _inline(self, call: sp.Basic, definition: sp.Lambda, place: Place) -> Steps[Any]:
        context, name = self._context, type(call).__name__
        if name in place.scope.inlining:
            raise _circular(call)
        self._custom.inlined.setdefault(overload(call), call)
        values = yield from each(call.args, place)
        inside = context.bind(place, dict(zip(definition.variables, values, strict=True))).scope
        # Its free symbols are the compiled function's arguments, whatever the call site binds.
        inside = replace(inside, parent=context.root, inlining=(*inside.inlining, name))
        context.mark_exact([definition.expr] if context.is_exact(call) else [])
        value = yield definition.expr, place._replace(scope=inside)
        context.mark_exact(itertools.compress(call.args, map(context.is_exact, definition.variables)))
        return value

    def _constant(self, expr: sp.Basic) -> Value | None:
        constant = self._context.constant
        if isinstance(expr, (sp.Float, sp.NumberSymbol)):
            return constant(as_constant(expr))
        if type(expr) in _NONFINITE:
            return constant(_NONFINITE[type(expr)])
        if expr is sp.true or expr is sp.false:
            return Truth.of(constant(int(bool(expr)), Kind.BOOL))
        if expr is sp.I and not self._context.is_complex:
            raise NeedsComplex
        return Complex(constant(0), constant(1)) if expr is sp.I else None


def _outermost(summary: Summary, place: Place) -> Place:
    """Return `place` without the scopes and the guard that an expression ignores, to share its value."""
    scope = place.scope
    while scope.parent and not scope.bound & summary.free:
        scope = scope.parent
    if scope is not place.scope:
        # An index is out of range only if the loops around it run, so its check needs them.
        place = place._replace(scope=scope, loops=place.loops if summary.needs_host_check else ())
    return place._replace(guard=None) if place.guard and not place.guard.free & summary.bounds else place


def _same_as(expr: Any, place: Place) -> Steps[Any]:
    return (yield expr, place)


def _circular(call: sp.Basic) -> UnsupportedError:
    return UnsupportedError(
        f"the custom function {type(call).__name__} is defined by itself", "Define it without recursion."
    )
