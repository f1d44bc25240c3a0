"""Records the complex sums, products and powers that were lowered, so that they can be regrouped as such."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from alkajit.frontend.functions import complex_functions
from alkajit.frontend.functions.complex_numbers import Complex, Number
from alkajit.ir import Builder, Op, Program, Term
from alkajit.ir.encoding import encode
from alkajit.ir.program import DerivativeRule
from .printed_order import factors_of

# Regrouping takes about as long as optimising a short formula, and cannot speed one up by much.
_MIN_PRODUCTS, _PRODUCTS_PER_DIVISION = 24, 3
_CONST, _NEG = Op.CONST, Op.NEG

Key = tuple[int, int, bool]  # the positions of a value's parts without their signs, and whether those differ


class Step(NamedTuple):
    """An ADD or a MUL of any number of values, a POW by a positive `degree`, or a DIV of 1 by its operand."""

    op: Op
    operands: Sequence[Number]
    result: Complex
    degree: int = 1
    has_minus: bool = False  # whether a sum is written with one. The signs of its nodes do not tell.


class Lowered(NamedTuple):
    """A formula as the frontend's builder holds it, before any transform such as a gradient."""

    program: Program  # of all nodes, whether they are needed or not
    custom_derivatives: Mapping[int, tuple[tuple[int, ...], DerivativeRule]]
    steps: Sequence[Step]

    def encoded(self) -> bytes:
        """Describe the nodes and the steps, for a cache's key."""
        steps = [
            (op.name, degree, minus, list(map(_positions, [result, *operands])))
            for op, operands, result, degree, minus in self.steps
        ]
        derivatives = [(position, operands) for position, (operands, _) in self.custom_derivatives.items()]
        return encode(self.program) + repr((steps, derivatives)).encode()


# Builds the same outputs in another builder, and returns their positions.
ComplexPass = Callable[[Lowered, Builder], Sequence[int]]


class ComplexSteps:
    """The steps whose operands have two parts. On the axes, regrouping the real nodes does as well."""

    def __init__(self) -> None:
        self.by_result: dict[Key, Step] = {}
        self._products = 0

    @property
    def are_worth_regrouping(self) -> bool:
        return self._products >= _MIN_PRODUCTS

    def note_sum(self, terms: Sequence[Number], result: Number, exprs: Sequence[Any]) -> None:
        if isinstance(result, Complex) and any(key_of(term)[0] in self.by_result for term in terms):
            self._note(Step(Op.ADD, terms, result, has_minus=any(map(has_minus, exprs))))

    def note_product(self, factors: Sequence[Number], result: Number) -> None:
        if isinstance(result, Complex) and (general := list(filter(has_two_parts, factors))):
            divisions = sum(factor.inverse_of is not None for factor in general)
            if divisions or sum(not _is_constant(factor) for factor in factors) > 1:
                work = len(general) - 1 + divisions * (_PRODUCTS_PER_DIVISION - 1)
                self._note(Step(Op.MUL, factors, result), work)

    def note_power(self, base: Number, exponent: Number, result: Number) -> None:
        constant = exponent.constant if isinstance(exponent, Term) else None
        if not has_two_parts(result) or constant is None or constant.exponent < -1:
            return
        if abs(degree := float(constant)) > complex_functions.MAX_MULTIPLIED_POWER:
            return
        if result.inverse_of:
            self._note(Step(Op.DIV, [result.inverse_of], result), _PRODUCTS_PER_DIVISION)
            return
        base = Complex.of(base)
        if not degree.is_integer():
            if degree > 0:
                return
            base, degree = complex_functions.sqrt(base), 2 * degree
        if degree < 0:
            self._note(Step(Op.DIV, [base], base := base.reciprocal), _PRODUCTS_PER_DIVISION)
        if abs(degree) > 1:
            self._note(Step(Op.POW, [base], result, int(abs(degree))), 1)

    def _note(self, step: Step, products: int = 0) -> None:
        if (key := key_of(step.result)[0]) not in self.by_result:
            self.by_result[key] = step
            self._products += products


def key_of(value: Number) -> tuple[Key, bool]:
    """The key that a value shares with its negation, and which of the two it is."""
    if isinstance(value, Term):
        size, is_negative = without_sign(value)
        return (size, -1, False), is_negative
    (re, re_negative), (im, im_negative) = without_sign(value.re), without_sign(value.im)
    if value.re.is_constant(0):
        return (-1, im, False), im_negative
    return (re, im, re_negative != im_negative), re_negative


def without_sign(x: Term) -> tuple[int, bool]:
    """The position of x without a NEG, and whether it has one. This adds no node, so threads may call it."""
    return (x.node.args[0], True) if x.node.op is _NEG else (x.position, False)


def has_two_parts(value: Number) -> TypeGuard[Complex]:
    """Whether neither part of a value is known to be zero."""
    return isinstance(value, Complex) and not value.is_real and not value.re.is_constant(0)


def has_minus(term: Any) -> bool:
    """Whether a term of a SymPy sum is written with a minus sign."""
    first = factors_of(term)[0]
    return bool(first.is_Number and first.is_negative)


def _positions(value: Number) -> tuple[int, ...]:
    """The positions of a value's parts, and then of those of the value that it inverts."""
    if isinstance(value, Term):
        return (value.position,)
    return tuple([part.position for z in (value, value.inverse_of) if z for part in (z.re, z.im)])


def _is_constant(value: Number) -> bool:
    return (
        value.node.op is _CONST if isinstance(value, Term) else value.re.node.op is _CONST is value.im.node.op
    )
