"""Exact arithmetic and remainders on integers that are double words."""

import math
from typing import NamedTuple

from alkajit.ir import Op, Term
from alkajit.ir.constants import FLOAT64_BITS
from alkajit.ir.loops import LoopBuilder
from .double_words import DoubleWord

DOUBLE_WORD_BITS = 100  # that every step holds exactly
_LIMB = 2**32


def add(a: DoubleWord, b: DoubleWord) -> DoubleWord:
    return a.plus(b).normalized


def multiply(a: DoubleWord, b: DoubleWord) -> DoubleWord:
    return a.times(b).normalized


def divide(dividend: DoubleWord, divisor: DoubleWord) -> tuple[DoubleWord, DoubleWord]:
    """Python's `divmod`."""
    quotient, rest = _nearest_quotient(dividend, divisor)
    step = DoubleWord.of(_are_opposite(rest, divisor).choose(-1, 0))
    return add(quotient, step), _with_sign_of(divisor, rest)


class Modulus(NamedTuple):
    """Modular arithmetic on double words, with balanced residues: the representatives nearest to 0."""

    value: DoubleWord
    largest: float  # a bound on its size

    def reduce(self, a: DoubleWord) -> DoubleWord:
        return _nearest_quotient(a, self.value)[1]

    def remainder(self, residue: DoubleWord) -> DoubleWord:
        return _with_sign_of(self.value, residue)

    def multiply(self, a: DoubleWord, b: DoubleWord) -> DoubleWord:
        """The residue of a * b. If that could outgrow a double word, b is taken one limb at a time."""
        if self.largest < 2 ** (DOUBLE_WORD_BITS / 2):
            return self.reduce(multiply(a, b))
        upper = (b.high / _LIMB + 0.5).apply(Op.FLOOR)
        lower, limb = DoubleWord.of(b.high - upper * _LIMB + b.low), DoubleWord.of(upper.lift(_LIMB))
        shifted = multiply(self.reduce(multiply(a, DoubleWord.of(upper))), limb)
        return self.reduce(add(shifted, multiply(a, lower)))

    def power(self, base: DoubleWord, exponent: Term, counter: Term) -> DoubleWord:
        """The residue of a power, by squaring in a loop on `counter`. NaN unless 0 <= exponent < 2**53."""
        is_valid = exponent.lift(-1).below(exponent) & exponent.below(2**FLOAT64_BITS)
        bits = (is_valid.choose(exponent, 0) + 1).apply(Op.LOG2).apply(Op.FLOOR) + 1
        initial = [*self.reduce(DoubleWord.of(is_valid.choose(1, math.nan))), *self.reduce(base), exponent]
        loop = LoopBuilder(counter)
        *words, rest = map(loop.carry, initial)
        result, square, half = DoubleWord(*words[:2]), DoubleWord(*words[2:]), (rest * 0.5).apply(Op.FLOOR)
        result = self.multiply(result, square).where((half * 2).below(rest), result)
        next_values = [*result, *self.multiply(square, square), half]
        results = loop.finish(bits.apply(Op.TO_INT), next_values)
        return DoubleWord(results[0], results[1])


def _are_opposite(a: DoubleWord, b: DoubleWord) -> Term:
    return (a.high * b.high).below(0)


def _with_sign_of(divisor: DoubleWord, rest: DoubleWord) -> DoubleWord:
    return add(rest, divisor).where(_are_opposite(rest, divisor), rest)


def _nearest_quotient(dividend: DoubleWord, divisor: DoubleWord) -> tuple[DoubleWord, DoubleWord]:
    """The nearest quotient, and its remainder of either sign. Both are NaN if the dividend is too large."""
    is_exact = abs(dividend.high).below(2**DOUBLE_WORD_BITS)
    rest, steps = DoubleWord(is_exact.choose(dividend.high, math.nan), dividend.low), []
    for _ in range(2):  # each finds 50 bits of the quotient
        steps.append(DoubleWord.of((rest.high / divisor.high + 0.5).apply(Op.FLOOR)))
        rest = add(rest, multiply(steps[-1], divisor).negated)
    return add(*steps), rest
