"""The state that the lowering rules share, and the protocol that they follow.

A rule is a generator. It yields `(expression, place)` and is sent that expression's value, so rules read
as if they recursed, while the depth of an expression costs no stack.
"""

import contextlib
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import sympy as sp

from alkajit.errors import ArgumentValueError, UnsupportedError
from alkajit.frontend.functions.complex_numbers import Complex, Number
from alkajit.frontend.functions.spec import FunctionSpec
from alkajit.frontend.functions.table import ELEMENTARY
from alkajit.frontend.functions.values import Value, are_real, as_number, as_real
from alkajit.frontend.reading.arguments import Arguments
from alkajit.frontend.reading.size import BoundedBuilder
from alkajit.frontend.reading.sympy_dag import Structure, parts_of
from alkajit.ir import Constant, Kind, Term
from alkajit.ir.analysis.ranges import Range, Ranges
from alkajit.support import lazy
from alkajit.support.attributes import cached_property
from .complex_steps import ComplexSteps
from .inputs import Inputs
from .printed_order import PrintedOrder

if TYPE_CHECKING:
    from alkajit.frontend.functions import special
else:
    special = lazy.module("alkajit.frontend.functions.special")

Known = dict[int, Value | None]
LoopKey = tuple[int, int]  # the identity of a Sum or Product, and the number of one of its limits


class EnclosingLoop(NamedTuple):
    """A loop that encloses the expression being lowered."""

    counter: Term
    length: Term  # the trip count, negative if the bounds are reversed
    variable: Term  # the value of the symbol that it binds
    key: LoopKey


@dataclass(eq=False)
class Scope:
    """The symbols that a Sum, a Lambda or a Subs binds, linked to the enclosing scope."""

    parent: "Scope | None" = None
    bindings: Mapping[sp.Basic, Value] = field(default_factory=dict)
    bound: int = 0  # their bits in the `Structure`
    copies: int = 1  # how many times unrolling repeats what is here
    inlining: tuple[str, ...] = ()  # the custom functions being inlined here
    # See `Place.known`. Its other fields are the key.
    lowered: dict[object, Known] = field(default_factory=dict, init=False)


class LoopGuard(NamedTuple):
    """A Piecewise condition on a Sum's bounds. Where it is false the loop is skipped, as it may be huge."""

    holds: int  # an IR position
    free: int  # the bits of its symbols


class Place(NamedTuple):
    """The environment in which a subexpression is lowered: its scope, conditions, loops and arithmetic."""

    scope: Scope
    guarded: bool = False  # by a condition, so that the value may never be used
    loops: tuple[EnclosingLoop, ...] = ()  # around it, outermost first. Any of them may be empty.
    guard: LoopGuard | None = None  # only the outermost, so that a shared graph is not lowered once per path
    is_complex: bool = False  # under re, im or arg, which get complex arithmetic even in a real expression
    in_remainder: bool = False  # under Mod or Rem, where a rounded integer has no correct digit

    @property
    def known(self) -> Known:
        """The values lowered here, by their expressions' id(). None marks one that is being lowered."""
        return self.scope.lowered.setdefault(self[1:], {})

    @property
    def under_condition(self) -> "Place":
        return self._replace(guarded=True)

    @property
    def is_always_reached(self) -> bool:
        return not self.guarded and not self.loops


T = TypeVar("T")
Steps = Generator[tuple[Any, Place], Any, T]
Rule = Callable[["Context", Any, Place], Steps[Value]]


class PendingCheck(NamedTuple):
    """An index, trip count or loop bound for the host to check at each call."""

    value: Term
    place: Place
    table: tuple[int, int] | None = None  # the argument and axis, of an index
    counter: int | None = None  # the loop's, of a trip count


class NeedsComplex(Exception):
    """Raised to restart lowering in complex arithmetic, when real lowering meets a complex value."""


class Context:
    """The state that all rules share while one formula is lowered, such as the builder and the inputs."""

    def __init__(
        self,
        arguments: Arguments,
        structure: Structure,
        complex_arguments: Collection[int] = (),
        is_complex: bool = False,
        math: str = "strict",
        exact: Iterable[int] = (),
    ) -> None:
        self.builder = BoundedBuilder()
        self.structure = structure
        self.is_complex = is_complex  # unless this or the `Place` is, a non-real value becomes NaN
        self.has_complex_values = False  # whether a function has given one under re, im or arg
        self.complex_steps = ComplexSteps()
        self.is_strict = math == "strict"
        self.inputs = Inputs(self.builder, arguments, structure, complex_arguments)
        self.root = Scope()
        self.host_checks: list[PendingCheck] = []
        self.is_for_jacobian = False  # whether many derivatives of each value will be taken
        self.unrolled: Mapping[LoopKey, int] = {}  # long loops to unroll, up to these trip counts
        self.printed_order = PrintedOrder(structure)
        self.exact = set(exact)  # the identities of the expressions that feed a jump discontinuity
        self._rounded: list[Any] = []  # the expressions that were lowered with a rounded coefficient
        self.inner_sums: set[int] = set()  # the identities of the sums inside a Horner form
        self.powers: dict[int, tuple[object, int]] = {}  # the memo of `may_hold_polynomial`
        self.keepalive: list[Any] = []  # the expressions in `Place.known`, so that no id() is used again

    def mark_exact(self, exprs: Iterable[Any]) -> None:
        """Mark expressions and their parts as operands of a discontinuous function; see `jumps`."""
        pending = list(exprs)
        while pending:
            expr = self.structure.resolved(pending.pop())
            if not self.is_exact(expr):
                self.exact.add(self.structure[expr].identity)  # so all uses, guards too, get one value
                pending += parts_of(expr)

    def is_exact(self, expr: Any) -> bool:
        return bool(self.exact) and self.structure[expr].identity in self.exact

    def note_rounded(self, expr: Any) -> None:
        self._rounded.append(expr)

    @property
    def is_stale(self) -> bool:
        """Whether lowering must restart, as `mark_exact` hit a value already lowered with a rounded ratio."""
        return bool(self.exact) and any(map(self.is_exact, self._rounded))

    def constant(self, value: Constant | float, kind: Kind = Kind.REAL) -> Term:
        return Term(self.builder, self.builder.constant(value, kind))

    @cached_property
    def _ranges(self) -> Ranges:
        return Ranges(self.builder.__getitem__, self.inputs.promises)

    def range(self, term: Term) -> Range:
        return self._ranges[term.position]

    def call(self, name: str, values: Sequence[Value], place: Place) -> Number:
        """Apply a numeric function, in real arithmetic wherever that gives the same value."""
        function = spec_of(name)
        if function.real and not self.is_complex and not place.is_complex and are_real(values):
            return function.real(*values)
        operands = list(map(as_number, values))
        if self.is_complex:
            return self._in_complex(name, operands)
        if function.real is None:
            raise NeedsComplex
        # atan2 is real on reals, and its complex form ignores the signs of zeros.
        if place.is_complex and not (name == "atan2" and are_real(operands)):
            # A real expression is not refused for a complex value that it may never have: that is NaN.
            operands = operands if function.complex else list(map(as_real, operands))
            with contextlib.suppress(UnsupportedError):
                value = self._in_complex(name, operands)
                self.has_complex_values |= isinstance(value, Complex)
                return value
        return function.real(*map(as_real, operands))

    def _in_complex(self, name: str, operands: Sequence[Number]) -> Number:
        function, reals = spec_of(name), [operand for operand in operands if isinstance(operand, Term)]
        if len(reals) == len(operands):
            if function.real and self._stays_real(name, reals):
                return function.real(*reals)
            if function.continued:
                return Complex.of(function.continued(*reals)).simplest
            if function.complex is None:
                raise UnsupportedError(
                    f"{name} may not be real at these arguments, and its complex values are not supported",
                    "Declare their symbols positive=True, or hold them in its real domain by Min or Max.",
                )
        if function.complex is None:
            raise UnsupportedError(
                f"{name} of a complex value is not supported",
                "If the value is real, wrap it in re() or declare its symbols positive=True.",
            )
        result = function.complex(*map(Complex.of, operands))
        if name == "pow":
            self.complex_steps.note_power(operands[0], operands[1], result)
        return result.simplest if isinstance(result, Complex) else result

    def bind(
        self,
        place: Place,
        bindings: Mapping[sp.Basic, Value],
        loop: EnclosingLoop | None = None,
        copies: int = 1,
    ) -> Place:
        """Return the place inside a new scope with these bindings, and inside `loop` if it is given."""
        bindings = {key.label if isinstance(key, sp.Idx) else key: value for key, value in bindings.items()}
        for symbol in bindings:
            if not isinstance(symbol, sp.Symbol):
                raise UnsupportedError(
                    f"a variable of type {type(symbol).__name__} cannot be bound",
                    "Call .doit() on the expression.",
                )
            if symbol in self.structure.definitions:
                raise ArgumentValueError(
                    f"cse assigns to {symbol.name}, which the expression binds itself", "Use another symbol."
                )
        outer, bound = place.scope, sum(map(self.structure.bit, bindings))
        scope = Scope(outer, bindings, bound, outer.copies * copies, outer.inlining)
        return place._replace(scope=scope, loops=(*place.loops, loop) if loop else place.loops)

    def _stays_real(self, name: str, operands: Sequence[Term]) -> bool:
        if name in ("pow", "powm1"):
            base, exponent = operands
            return self.range(exponent).is_integer or self.range(base).low >= 0
        spec, arity = spec_of(name), len(operands)
        return all(self.range(x).within(spec.range_of(at, arity)) for at, x in enumerate(operands))


def spec_of(name: str) -> FunctionSpec:
    """The numeric function with this name of SymPy's."""
    return ELEMENTARY.get(name) or special.SPECIAL[name]


def each(exprs: Iterable[Any], place: Place) -> Steps[list[Value]]:
    """Lower the expressions in order, and return their values."""
    values, known = [], place.known.get
    for expr in exprs:
        value = known(id(expr))
        values.append((yield expr, place) if value is None else value)
    return values


def on_operands(function: Callable[..., Value]) -> Rule:
    """Make a rule that lowers a node's `args` and passes their values to `function`."""

    def rule(context: Context, expr: Any, place: Place) -> Steps[Value]:
        return function(*(yield from each(expr.args, place)))

    return rule
