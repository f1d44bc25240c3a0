"""Recover exact SymPy values for the IR's constants, which are only high-precision floats."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from decimal import Context
from fractions import Fraction
from typing import Any

import sympy as sp

from alkajit.frontend.formula import Formula
from alkajit.frontend.reading.size import BoundedBuilder
from alkajit.frontend.to_sympy import FORMS
from alkajit.ir import Constant, Kind, Op
from alkajit.ir.constants import evaluate, mp

# A ratio that is this short and matches this many bits is no accident.
_LONGEST_RATIO_BITS, _MATCHED_BITS = 2000, 2200
_LONGEST_EXACT_BITS = 256  # a longer value may have been rounded
_MAX_TERMS = 120
_SHORT_BITS = 24
_DECIMAL_DIGITS = 17
_MAX_MAGNITUDE = 1100
_USUAL = (sp.pi, sp.sqrt(sp.pi), sp.E, sp.log(2), sp.log(10))
# Functions that may map a constant to a rational, and their inverses.
_TRANSFORMS: list[tuple[Callable[[Any], Any], Callable[[Any], Any]]] = [
    (lambda value: value * value, sp.sqrt),
    (lambda value: value**3, sp.cbrt),
    (mp.ln, sp.exp),
    (mp.exp, sp.log),
]


def as_fraction(constant: Constant) -> Fraction | None:
    """Recover the rational that was rounded to `constant`, by its continued fraction, or return None."""
    if not constant.is_finite or abs(constant.magnitude) > _MAX_MAGNITUDE:
        return None
    sign = -1 if constant.negative else 1
    value = sign * int(constant.mantissa) * Fraction(2) ** constant.exponent
    if constant.is_integer or constant.bits <= _LONGEST_EXACT_BITS:
        return value
    numer, denom = value.as_integer_ratio()
    (last_p, last_q), (p, q) = (0, 1), (1, 0)
    for _ in range(_MAX_TERMS):
        quotient, rest = divmod(numer, denom)
        last_p, last_q, p, q = p, q, quotient * p + last_p, quotient * q + last_q
        numer, denom = denom, rest
        if (p * q).bit_length() > _LONGEST_RATIO_BITS:
            break
        if rest << _MATCHED_BITS < abs(p) * value.denominator:
            return Fraction(p, q)
    return None


def as_float(constant: Constant) -> sp.Float:
    """Convert a constant to a SymPy Float that prints enough digits to round-trip: 15, or else 20."""
    short = sp.Float(float(constant))
    return short if float(str(short)) == float(constant) != 0 else sp.Float(mp.make_mpf(tuple(constant)), 20)


def longest_ratio(exact: sp.Expr) -> int:
    """The greatest bit length of p*q among the rational numbers p/q in the expression."""
    return max([int(ratio.p * ratio.q).bit_length() for ratio in exact.atoms(sp.Rational)], default=0)


class ExactConstants:
    """Maps the IR's rounded constants back to exact SymPy values, such as 1/3 or 2*pi, or to None."""

    def __init__(self) -> None:
        self._exact: dict[Constant, sp.Expr | None] = {Constant.of(math.nan): sp.nan}
        self._units: dict[Constant, sp.Expr] = {}
        self.has_floats = False  # whether the formula has Floats, so that the result may too
        self.learn([*_USUAL, sp.oo, -sp.oo])

    def learn(self, values: list[sp.Expr]) -> None:
        for value in values:
            self.has_floats |= isinstance(value, sp.Float)
            program = Formula([], value).lower().program
            if len(program.outputs) == 1 and (constant := program.nodes[-1].constant):
                self.define(constant, value)

    def define(self, constant: Constant, value: sp.Expr) -> None:
        # 2.0 would make Floats of the exact numbers around it.
        if isinstance(value, sp.Float) and max(constant.bits, abs(constant.magnitude)) <= _SHORT_BITS:
            return
        if self._exact.get(constant) is None:
            self._exact[constant] = value
            if constant.is_finite and not value.is_Number:
                self._units[constant] = value

    def derive(self, constant: Constant, op: Op, operands: Sequence[Constant]) -> None:
        """Record the exact value of `constant`, the result of `op`, if its operands have exact values."""
        if None not in (values := list(map(self, operands))):
            # Evaluated, (1 + 1e-9)**1e9 would be a ratio of huge integers.
            self.define(constant, sp.Pow(*values, evaluate=False) if op is Op.POW else FORMS[op](*values))

    def __call__(self, constant: Constant) -> sp.Expr | None:
        if constant not in self._exact:
            exact = next(self._guesses(constant), None)
            is_long = self.has_floats and exact is not None and longest_ratio(exact) > 2 * _SHORT_BITS
            self._exact[constant] = as_float(constant) if is_long else exact
        return self._exact[constant]

    def _guesses(self, constant: Constant) -> Iterator[sp.Expr]:
        if (opposite := self._exact.get(evaluate(operator.neg, [constant]))) is not None:
            yield -opposite
        if (ratio := as_fraction(constant)) is not None:
            yield sp.Rational(ratio)
        if not constant.is_finite or abs(constant.magnitude) > _MAX_MAGNITUDE:
            return
        for unit, exact in self._units.items():
            for degree in (1, -1, 2):
                if ratio := _rational(lambda a, b, n=degree: a / b**n, constant, unit):
                    yield ratio * exact**degree
        for transform, inverse in _TRANSFORMS:
            if ratio := _rational(transform, constant._replace(negative=0)):
                yield (-1) ** constant.negative * inverse(ratio)


def _rational(function: Callable[..., Any], *operands: Constant) -> sp.Rational | None:
    ratio = as_fraction(evaluate(function, operands))
    return None if ratio is None else sp.Rational(ratio)


class ExactConstantBuilder(BoundedBuilder):
    """An IR builder that records in `constants` the exact SymPy value of each constant that it folds."""

    def __init__(self, constants: ExactConstants) -> None:
        super().__init__()
        self._constants = constants

    def constant(self, value: Constant | float, kind: Kind = Kind.REAL) -> int:
        """Add a constant. A short decimal is recorded as a Float, so that it prints as it was typed."""
        if isinstance(value, Constant) and (ratio := as_fraction(value)) is not None:
            decimal = Context(_DECIMAL_DIGITS).divide(*ratio.as_integer_ratio())
            if decimal == ratio and (ratio.denominator > 1 or abs(ratio) >= 2**53):
                self._constants.has_floats = True
                self._constants.define(value, sp.Float(str(decimal), 2 * _DECIMAL_DIGITS))
        return super().constant(value, kind)

    def apply(self, op: Op, *args: int) -> int:
        node = self[position := super().apply(op, *args)]
        if node.constant and node.kind is Kind.REAL and self._constants(node.constant) is None:
            operands = [constant for arg in args if (constant := self[arg].constant)]
            if len(operands) == len(args):
                self._constants.derive(node.constant, op, operands)
        return position


def constants_in(expr: sp.Basic) -> list[sp.Expr]:
    """The constant subexpressions, and the products or sums of constants that the front end will fold."""
    found = []
    for part in sp.postorder_traversal(expr):
        if isinstance(part, sp.Expr) and part.is_number:
            found.append(part)
        elif isinstance(part, sp.Add | sp.Mul):
            numbers = [arg for arg in part.args if arg.is_number]
            found += [part.func(*numbers, evaluate=False)] if len(numbers) > 1 else []
    return list(dict.fromkeys(found))
