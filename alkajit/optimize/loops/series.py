"""Sums a series by Horner's rule and angle addition, in place of a power or a sine for each term.

The terms are cut into segments, and those into unrolled blocks. A factor that follows a recurrence is
computed directly at the start of a segment, and stepped once for each block. Inside a block, the terms are
summed relative to its value there. A segment that leaves the range is summed again, term by term.
"""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.frontend.functions.complex_numbers import Complex, plus, times, unsigned
from alkajit.ir import Kind, Op, Term
from alkajit.ir.loops import LoopBuilder
from alkajit.optimize.precision.double_words import DoubleWord, fenced
from alkajit.special.integers import by_squaring
from .body import TINY, LoopBody, narrowed, quotient, remainder, scaled, shifted
from .factors import Basis, Factors, Hypergeometric, Wave

BLOCK = 8
# Each step adds to a factor's error, which hardly shows in float32, since the steps are float64.
_SEGMENT = {"float64": 128, "float32": 1024}
_SHORT_FRACTIONS = 4  # their denominator. Powers of longer ones are soon rounded.
_MIN_POLE_DISTANCE = 1 / 16
_MAX_CANCELLATION = 32  # the size of totals that are added, over that of their sum
_MAX_GROWTH = 8  # from one term to the next, beside a sine that passes through 0
_MAX_CORRECTION = 2.0**-26  # whose square is lost in rounding


class _State(NamedTuple):
    """The factors in one iteration."""

    products: dict[Basis, Term]  # of hypergeometric factors
    units: dict[int, Complex]  # the cosine and sine, by the position of the angle

    @property
    def values(self) -> list[Term]:
        return [*self.products.values(), *(part for z in self.units.values() for part in (z.re, z.im))]

    def with_values(self, values: Iterator[Term]) -> "_State":
        products = {basis: next(values) for basis in self.products}
        return _State(products, {angle: Complex(next(values), next(values)) for angle in self.units})


class Series:
    """Builds the loops for several sums over one counter. Each sum maps its bases to their coefficients."""

    def __init__(
        self, body: LoopBody, factors: Factors, sums: Sequence[dict[Basis, Term]], dtype: np.dtype[Any]
    ) -> None:
        self._body, self._dtype = body, dtype
        self._one = body.counter.lift(1)
        used = {at: factors.found[at] for monomials in sums for basis in monomials for at, _ in basis}
        self._waves = {at: factor for at, factor in used.items() if isinstance(factor, Wave)}
        self._others = {at: factor for at, factor in used.items() if isinstance(factor, Hypergeometric)}
        self._angles = {wave.angle.position: wave for wave in self._waves.values()}
        self._products = [*filter(None, dict.fromkeys(self._without_waves(b) for one in sums for b in one))]
        self._sums = [self._grouped(monomials) for monomials in sums]
        self._parts = [part for groups in self._sums for group in groups for part in group]

    def totals(
        self, count: Term, initial: Sequence[Term], terms: Sequence[Term], assumed: Sequence[Term]
    ) -> list[Term]:
        """Add `count` terms to each initial value. The plain `terms` serve where the `assumed` fail too."""
        length, segments = _SEGMENT[self._dtype.name], self._body.new_loop()
        first = scaled(segments.counter, length)
        remaining = count.apply(Op.INT_ADD, scaled(segments.counter, -length))
        size = remaining.apply(Op.INT_MIN, count.lift(length, Kind.INT))
        blocks = quotient(size, BLOCK)
        middle = first.apply(Op.INT_ADD, scaled(blocks, BLOCK))

        start = self._direct(first)
        end, subtotals = self._run(first, blocks, BLOCK, start, [count.lift(0)] * len(self._parts))
        _, subtotals = self._run(middle, remainder(size, BLOCK), 1, end, subtotals)
        totals, not_cancelling = self._combined(iter(subtotals))
        checks = [*assumed, *self._not_exact(), *not_cancelling, *self._not_at_poles(first)]
        checks += self._not_magnifying_zeros(first)
        checks += self._range_checks(first, start, middle, end, totals)
        is_right = functools.reduce(operator.and_, checks)

        # This loop keeps the old counter, by which the host knows the number of terms.
        again = LoopBuilder(self._body.counter)
        iteration = first.apply(Op.INT_ADD, again.counter)
        plain = again.finish(size, [again.carry(0) + self._body.at(term, iteration) for term in terms])
        chosen = map(is_right.choose, totals, plain)
        next_values = [segments.carry(value) + total for value, total in zip(initial, chosen, strict=True)]
        return list(segments.finish(quotient(shifted(count, length - 1), length), next_values))

    def _without_waves(self, basis: Basis) -> Basis:
        return tuple(pair for pair in basis if pair[0] in self._others)

    def _grouped(self, monomials: dict[Basis, Term]) -> list[list[dict[Basis, Term]]]:
        """Divide a sum into parts with totals of their own, in groups that may cancel, as x**k - 1 does.

        An angle's sine and cosine make one part. Parts that read different table entries seldom cancel.
        """
        entries = [
            tuple(term.position for term in self._body.terms([coefficient]) if term.node.op is Op.LOOKUP)
            for coefficient in monomials.values()
        ]
        groups: dict[object, dict[object, dict[Basis, Term]]] = {}
        for basis, read in zip(monomials, entries, strict=True):
            angles = sorted(self._waves[at].angle.position for at, _ in basis if at in self._waves)
            group = groups.setdefault(read if all(entries) else (), {})
            group.setdefault((self._without_waves(basis), *angles), {})[basis] = monomials[basis]
        if all(len(group) == 1 for group in groups.values()):
            return [[monomials]]
        return [list(group.values()) for group in groups.values()]

    def _combined(self, subtotals: Iterator[Term]) -> tuple[list[Term], list[Term]]:
        """Add up each sum's parts. Return the totals, and the conditions under which no group cancels.

        Parts that cancel leave errors that the direct terms may not have: x**k - 1 is exactly 0 at first.
        """
        totals, conditions = [], []
        for groups in self._sums:
            total = self._one.lift(0)
            for group in groups:
                values = [next(subtotals) for _ in group]
                value = functools.reduce(operator.add, values)
                total = plus(total, value)
                if len(values) > 1:
                    size = functools.reduce(operator.add, map(abs, values))
                    conditions.append(~(abs(value) * _MAX_CANCELLATION).below(size))
            totals.append(total)
        return totals, conditions

    def _run(
        self, first: Term, count: Term, size: int, start: _State, initial: Sequence[Term]
    ) -> tuple[_State, list[Term]]:
        """Add `count` blocks of `size` terms, from the iteration `first`. Return the last state and sums."""
        loop = self._body.new_loop()
        state = start.with_values(map(loop.carry, start.values))
        iteration, totals = first.apply(Op.INT_ADD, scaled(loop.counter, size)), []
        for value, monomials in zip(initial, self._parts, strict=True):
            total = loop.carry(value)
            for basis, coefficient in monomials.items():
                total = self._add_block(total, state, basis, coefficient, iteration, size)
            totals.append(total)
        results = iter(loop.finish(count, [*self._stepped(state, iteration, size).values, *totals]))
        return start.with_values(results), list(results)

    def _add_block(
        self, total: Term, state: _State, basis: Basis, coefficient: Term, iteration: Term, size: int
    ) -> Term:
        """Add one monomial's terms in a block to the total."""
        product, (coefficient, is_negated) = self._without_waves(basis), unsigned(coefficient)
        waves = [self._waves[at] for at, _ in basis if at in self._waves]
        values = [self._body.at(coefficient, iteration, offset) for offset in range(size)]
        ratios = [self._ratio(product, iteration, offset) for offset in range(size - 1)]
        for wave in waves[1:]:
            unit = _narrowed(state.units[wave.angle.position])
            turned = (_part(wave, unit, turn) for turn in self._turns(wave, size))
            values = list(map(times, values, turned))
        if waves:
            weights = [self._one]
            for ratio in ratios:
                weights.append(times(weights[-1], ratio))
            turns = [turn * weight for turn, weight in zip(self._turns(waves[0], size), weights, strict=True)]
            inner = Complex(_dot(values, [z.re for z in turns]), _dot(values, [z.im for z in turns]))
            block = _part(waves[0], state.units[waves[0].angle.position], _narrowed(inner))
        else:
            block = values[-1]
            for value, ratio in zip(values[-2::-1], ratios[::-1], strict=True):
                block = _multiply_add(block, ratio, value)
            block = narrowed(block)
        return state.products.get(product, self._one).apply(Op.MULADD, -block if is_negated else block, total)

    def _turns(self, wave: Wave, size: int) -> list[Complex]:
        """The cosines and sines of the first `size` multiples of a wave's slope."""
        turns = [Complex.of(self._one), _narrowed(_unit(wave, wave.slope))]
        for multiple in range(2, size):
            turns.append(_rotated(turns[multiple // 2], turns[multiple - multiple // 2]))
        return turns[:size]

    def _growth(self, basis: Basis, count: int) -> Term:
        """The constant part of a product's ratio over `count` iterations."""
        if count > 1 and self._dtype == np.float32:  # float64 has digits to spare
            return by_squaring(self._growth(basis, 1), count)
        return self._quotient((self._others[at].growth(count), sign) for at, sign in basis)

    def _rational(self, basis: Basis, iteration: Term, offsets: Iterable[int]) -> Term:
        """The varying part of a product's ratio over some iterations."""
        return self._quotient(
            (self._body.at(linear, iteration, offset), sign * side)
            for offset in offsets
            for at, sign in basis
            for side, linears in ((1, self._others[at].above), (-1, self._others[at].below))
            for linear in linears
        )

    def _ratio(self, basis: Basis, iteration: Term, offset: int = 0) -> Term:
        return times(narrowed(self._growth(basis, 1)), self._rational(basis, iteration, [offset]))

    def _quotient(self, factors: Iterable[tuple[Term, int]]) -> Term:
        sides = {1: self._one, -1: self._one}
        for value, sign in factors:
            sides[sign] = times(sides[sign], value)
        return sides[1] if sides[-1].is_constant(1) else fenced(sides[1] / sides[-1])

    def _stepped(self, state: _State, iteration: Term, size: int) -> _State:
        """The state `size` iterations later."""
        products, units = {}, {}
        for basis, value in state.products.items():
            ratio = times(self._growth(basis, size), self._rational(basis, iteration, range(size)))
            products[basis] = value * fenced(ratio)
        for angle, wave in self._angles.items():
            if self._dtype == np.float32:  # float64 has digits to spare, so one sine serves
                turn = by_squaring(_unit(wave, wave.slope), size, _rotated)
            else:
                turn = _unit(wave, times(wave.slope, self._one.lift(size)))
            units[angle] = _rotated(state.units[angle], turn)
        return _State(products, units)

    def _value(self, position: int, iteration: Term) -> Term:
        """A hypergeometric factor, computed directly. Most series begin where that needs no call."""
        value = self._body.at(self._others[position].value, iteration)
        op, operands, slope = value.node.op, value.operands, self._others[position].slope
        if slope and (op is Op.EXP or slope.constant is None or not slope.constant.is_integer):
            exponent, error = self._argument(self._others[position].value.operands[-1], iteration)
            if not error.is_constant(0):
                base = operands[0]
                value = exponent.apply(op) if op is Op.EXP else base.apply(op, exponent)
                error = _small(error if op is Op.EXP else error * abs(base).apply(Op.LOG))
                return value.apply(Op.MULADD, error, value)
        if op is Op.POW:
            return operands[1].equals(0).choose(1, operands[1].equals(1).choose(operands[0], value))
        if op is Op.GAMMA:
            return (operands[0].equals(1) | operands[0].equals(2)).choose(1, value)
        return value

    def _direct(self, iteration: Term) -> _State:
        products, units = {}, {}
        for basis in self._products:
            products[basis] = self._quotient((self._value(at, iteration), sign) for at, sign in basis)
        for position, wave in self._angles.items():
            angle, error = self._argument(wave.angle, iteration)
            unit, is_zero = _unit(wave, angle), angle.equals(0)
            units[position] = Complex(is_zero.choose(1, unit.re), is_zero.choose(0, unit.im))
            if not error.is_constant(0):
                turn = Complex(self._one, _small(error * math.pi if Op.COSPI in wave.ops else error))
                units[position] = _rotated(units[position], turn)
        return _State(products, units)

    def _argument(self, affine: Term, iteration: Term) -> DoubleWord:
        """An angle or an exponent, with its rounding error if later terms have less, as they near 0."""
        if self._dtype == np.float32 or self._body.recedes_from_zero(affine):
            return DoubleWord(self._body.at(affine, iteration), self._one.lift(0))
        return self._body.double_word_at(affine, iteration)

    def _not_exact(self) -> Iterator[Term]:
        """Yield the condition under which terms like binomial(n, k)*x**k are rounded, as their ratios are.

        Where x is an integer or a short fraction, the direct terms are exact, and may cancel exactly.
        """
        divisors = {at for basis in self._products for at, sign in basis if sign < 0}
        values = {at: factor.value for at, factor in self._others.items()}
        gammas = {at for at, factor in self._others.items() if factor.slope is None}
        powers = [value for value in values.values() if value.node.op is Op.POW]
        if gammas - divisors and not self._waves and len(gammas) + len(powers) == len(values):
            bases = [power.operands[0] for power in powers if power.operands[0].constant is None]
            multiples = [fenced(base * _SHORT_FRACTIONS) for base in bases]
            if is_long := [one.apply(Op.FLOOR).below(one) for one in multiples]:
                yield functools.reduce(operator.or_, is_long)

    def _not_magnifying_zeros(self, first: Term) -> Iterator[Term]:
        """Yield the conditions under which no factor grows fast beside a sine like sin((n - k)*x).

        Where its angle is 0, a recurrence leaves a rounding error, which could outweigh the earlier terms.
        """
        if any(
            wave.is_sine and not self._body.recedes_from_zero(wave.angle) for wave in self._waves.values()
        ):
            yield from (abs(self._ratio(basis, first)).below(_MAX_GROWTH) for basis in self._products)

    def _not_at_poles(self, first: Term) -> Iterator[Term]:
        """Yield the conditions under which no rising argument of a gamma function starts near a pole.

        There its rounding matters, and a recurrence would hand that error on to terms that are accurate.
        """
        for factor in self._others.values():
            for linear in (*factor.above, *factor.below):
                if (slope := self._body.slope(linear)) and slope.constant and not slope.constant.negative:
                    value = self._body.at(linear, first)
                    distance = abs(value - (value + 0.5).apply(Op.FLOOR))
                    yield value.lift(0).below(value) | value.lift(_MIN_POLE_DISTANCE).below(distance)

    def _range_checks(
        self, first: Term, start: _State, last: Term, end: _State, totals: Sequence[Term]
    ) -> Iterator[Term]:
        """Yield the conditions under which no overflow or underflow has changed a segment's sums."""

        def is_harmless(value: Term, basis: Basis, iteration: Term, sign: int = 1) -> Term:
            """Whether a product, which is `value` to the power `sign`, is normal or else does not grow."""
            is_normal = value.lift(TINY).below(abs(value)) if sign > 0 else abs(value).below(1 / TINY)
            return is_normal | ~self._one.below(abs(self._ratio(basis, iteration)))

        for basis in self._products:
            yield is_harmless(start.products[basis], basis, first)
            for at, sign in basis:
                yield is_harmless(self._value(at, first), ((at, sign),), first, sign)
            if any(self._others[at].slope is None for at, _ in basis):
                yield is_harmless(end.products[basis], basis, last)
        for total in totals:
            yield abs(total).below(float(np.finfo(self._dtype).max))
        # A large factor would magnify an underflow inside a block.
        if sizes := [abs(value) for state in (start, end) for value in state.products.values()]:
            excess = functools.reduce(operator.add, sizes) - len(sizes)
            yield from (~(abs(total) / float(np.finfo(self._dtype).tiny)).below(excess) for total in totals)


def _unit(wave: Wave, angle: Term) -> Complex:
    return Complex(fenced(angle).apply(wave.ops[0]), fenced(angle).apply(wave.ops[1]))


def _small(error: Term) -> Term:
    """An error if a first-order correction removes it, or else 0."""
    return abs(error).below(_MAX_CORRECTION).choose(error, 0)


def _narrowed(z: Complex) -> Complex:
    return Complex(narrowed(z.re), narrowed(z.im))


def _multiply_add(a: Term, b: Term, c: Term) -> Term:
    is_trivial = c.is_constant(0) or any(x.is_constant(value) for x in (a, b) for value in (0, 1, -1))
    return fenced(plus(times(a, b), c)) if is_trivial else a.apply(Op.MULADD, b, c)


def _dot(values: Sequence[Term], weights: Sequence[Term]) -> Term:
    total = values[0].lift(0)
    for value, weight in zip(values, weights, strict=True):
        total = _multiply_add(value, weight, total)
    return total


def _rotated(a: Complex, b: Complex) -> Complex:
    return Complex(_dot([-a.im, a.re], [b.im, b.re]), _dot([a.re, a.im], [b.im, b.re]))


def _part(wave: Wave, a: Complex, b: Complex) -> Term:
    """The part of a complex product that the wave is."""
    product = _rotated(a, b)
    return product.im if wave.is_sine else product.re
