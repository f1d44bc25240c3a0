"""The arithmetic of each reduction, on scalars or vectors: the same on every target.

A point's value becomes an item. A few items are joined pairwise, and a state absorbs any number of those.
States merge in any order, and the last gives the result. Items and states are lists of values.
"""

import functools
import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from .llvm.writer import FunctionWriter, Type, Value

Fields = list[Value]


class Reducer:
    """`parts` is 2 for complex numbers. Unless a class says otherwise, a state is an item."""

    has_index = False  # as the last field

    def __init__(self, writer: FunctionWriter, dtype: np.dtype[Any], parts: int, lanes: int) -> None:
        self._writer = writer
        self._parts = parts
        self._format = np.finfo(dtype)
        self._bias = self._format.maxexp - 1
        self._real = Type.of(dtype, lanes)
        self._bits = Type(f"i{self._format.bits}", lanes)
        self._i32, self._i64 = Type("i32", lanes), Type("i64", lanes)

    def nothing(self) -> Fields:
        """The item that changes nothing."""
        raise NotImplementedError

    def lift(self, number: Fields, index: Value) -> Fields:
        """`index` is the point's place in its lane."""
        return number

    def join(self, a: Fields, b: Fields) -> Fields:
        raise NotImplementedError

    def empty(self) -> Fields:
        """The state of no points."""
        return self.nothing()

    def state_of(self, item: Fields) -> Fields:
        """Every state begins with the fields of an item."""
        return item + self.empty()[len(item) :]

    def absorb(self, state: Fields, item: Fields) -> Fields:
        return self.join(state, item)

    def merge(self, a: Fields, b: Fields) -> Fields:
        return self.join(a, b)

    def number(self, state: Fields, length: Value) -> Fields:
        """The result's parts. `length` is that of the lane."""
        return state[: self._parts]

    def integer(self, state: Fields, length: Value) -> Value:
        return self._writer.cast("fptosi", self.number(state, length)[0], self._i64)

    def choose(self, condition: Value, if_true: Fields, if_false: Fields) -> Fields:
        return [self._writer.select(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]

    def _intrinsic(self, name: str, *operands: Value) -> Value:
        return self._writer.call(operands[0].type, f"llvm.{name}.{operands[0].type.mangled}", operands)

    def _clamped(self, value: Value, low: int, high: int) -> Value:
        above = self._intrinsic("smax", value, value.type.constant(low))
        return self._intrinsic("smin", above, value.type.constant(high))

    def _any(self, conditions: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self._writer.binary, "or"), conditions)

    def _power_of_two(self, biased: Value) -> Value:
        """An exponent of 0 gives 0."""
        writer = self._writer
        bits = biased if biased.type == self._bits else writer.cast("zext", biased, self._bits)
        shifted = writer.binary("shl", bits, self._bits.constant(self._format.nmant))
        return writer.cast("bitcast", shifted, self._real)

    def _scaled(self, number: Fields) -> tuple[Value, Fields]:
        """A biased exponent, and the parts divided by that power of two, which is exact."""
        writer, exponents = self._writer, []
        for part in number:
            bits = writer.cast("bitcast", part, self._bits)
            bits = writer.binary("lshr", bits, self._bits.constant(self._format.nmant))
            bits = bits if bits.type == self._i32 else writer.cast("trunc", bits, self._i32)
            exponents.append(writer.binary("and", bits, self._i32.constant(2 * self._bias + 1)))
        largest = functools.reduce(functools.partial(self._intrinsic, "smax"), exponents)
        exponent = self._clamped(largest, 1, 2 * self._bias - 1)  # so that its inverse is a normal number
        inverse = self._power_of_two(writer.binary("sub", self._i32.constant(2 * self._bias), exponent))
        return exponent, [writer.binary("fmul", part, inverse) for part in number]


class _Sum(Reducer):
    """A state has the rounded total of each part, and then what those roundings lost."""

    def nothing(self) -> Fields:
        return [self._real.constant(0)] * self._parts

    def join(self, a: Fields, b: Fields) -> Fields:
        return [self._writer.binary("fadd", *pair) for pair in zip(a, b, strict=True)]

    def empty(self) -> Fields:
        return [self._real.constant(0)] * 2 * self._parts

    def absorb(self, state: Fields, item: Fields) -> Fields:
        totals, losses = zip(*map(self._add, state, state[len(item) :], item), strict=True)
        return [*totals, *losses]

    def merge(self, a: Fields, b: Fields) -> Fields:
        half = len(a) // 2
        return self.absorb(a[:half] + self.join(a[half:], b[half:]), b[:half])

    def number(self, state: Fields, length: Value) -> Fields:
        half = len(state) // 2
        return self.join(state[:half], list(map(self._finite, state[half:])))

    def integer(self, state: Fields, length: Value) -> Value:
        total, loss = (self._writer.cast("fptosi", state[field], self._i64) for field in (0, self._parts))
        return self._writer.binary("add", total, loss)

    def _add(self, total: Value, loss: Value, term: Value) -> tuple[Value, Value]:
        """Knuth's two-sum."""
        add, subtract = (functools.partial(self._writer.binary, opcode) for opcode in ("fadd", "fsub"))
        rounded = add(total, term)
        taken = subtract(rounded, total)
        loss = add(loss, add(subtract(total, subtract(rounded, taken)), subtract(term, taken)))
        if self._format.bits == 64:
            return rounded, loss
        # In float32, a few thousand losses would add up to enough for their own roundings to show.
        loss = self._finite(loss)
        total = add(rounded, loss)
        return total, subtract(loss, subtract(total, rounded))

    def _finite(self, loss: Value) -> Value:
        """The loss of an infinite total is NaN."""
        is_finite = self._writer.compare("olt", self._intrinsic("fabs", loss), self._real.constant(math.inf))
        return self._writer.select(is_finite, loss, self._real.constant(0))


class _Mean(_Sum):
    def number(self, state: Fields, length: Value) -> Fields:
        count = self._writer.cast("sitofp", length, Type(self._real.element))
        count = self._writer.with_lanes(count, self._real.lanes)
        return [self._writer.binary("fdiv", total, count) for total in super().number(state, length)]


class _Norm(Reducer):
    """A biased exponent, and then a sum of squares in units of that power of two."""

    def __init__(self, writer: FunctionWriter, dtype: np.dtype[Any], parts: int, lanes: int) -> None:
        super().__init__(writer, dtype, parts, lanes)
        self._sum = _Sum(writer, dtype, 1, lanes)

    def nothing(self) -> Fields:
        return [self._i32.constant(1), *self._sum.nothing()]

    def lift(self, number: Fields, index: Value) -> Fields:
        exponent, parts = self._scaled(number)
        squares = ([self._writer.binary("fmul", part, part)] for part in parts)
        return [exponent, *functools.reduce(self._sum.join, squares)]

    def join(self, a: Fields, b: Fields) -> Fields:
        return self._in_one_unit(self._sum.join, a, b)

    def empty(self) -> Fields:
        return [self._i32.constant(1), *self._sum.empty()]

    def absorb(self, state: Fields, item: Fields) -> Fields:
        return self._in_one_unit(self._sum.absorb, state, item)

    def merge(self, a: Fields, b: Fields) -> Fields:
        return self._in_one_unit(self._sum.merge, a, b)

    def number(self, state: Fields, length: Value) -> Fields:
        root = self._intrinsic("sqrt", *self._sum.number(state[1:], length))
        return [self._writer.binary("fmul", root, self._power_of_two(state[0]))]

    def _in_one_unit(self, combine: Callable[[Fields, Fields], Fields], a: Fields, b: Fields) -> Fields:
        writer, exponent = self._writer, self._intrinsic("smax", a[0], b[0])

        def converted(fields: Fields) -> Fields:
            lower = writer.binary("sub", fields[0], exponent)
            biased = writer.binary("add", writer.binary("add", lower, lower), self._i32.constant(self._bias))
            factor = self._power_of_two(self._intrinsic("smax", biased, self._i32.constant(0)))
            return [writer.binary("fmul", field, factor) for field in fields[1:]]

        return [exponent, *combine(converted(a), converted(b))]


class _Product(Reducer):
    """The parts, and an exponent. Otherwise a thread that got every 2 of 2, 1/2, 2, ... would overflow."""

    def nothing(self) -> Fields:
        return [*map(self._real.constant, (1, 0)[: self._parts]), self._i64.constant(0)]

    def lift(self, number: Fields, index: Value) -> Fields:
        exponent, parts = self._scaled(number)
        exponent = self._writer.binary("sub", exponent, self._i32.constant(self._bias))
        return [*parts, self._writer.cast("sext", exponent, self._i64)]

    def join(self, a: Fields, b: Fields) -> Fields:
        binary = self._writer.binary
        product = [binary("fmul", a[0], b[0])]
        if self._parts == 2:
            product = [
                binary("fsub", product[0], binary("fmul", a[1], b[1])),
                binary("fadd", binary("fmul", a[0], b[1]), binary("fmul", a[1], b[0])),
            ]
        *parts, exponent = self.lift(product, a[-1])
        return [*parts, binary("add", exponent, binary("add", a[-1], b[-1]))]

    def number(self, state: Fields, length: Value) -> Fields:
        writer, (*parts, left) = self._writer, state
        for _ in range(2):  # twice the range of one power of two takes any digits to 0 or infinity
            step = self._clamped(left, 1 - self._bias, self._bias)
            left = writer.binary("sub", left, step)
            biased = writer.cast(
                "trunc", writer.binary("add", step, step.type.constant(self._bias)), self._i32
            )
            parts = [writer.binary("fmul", part, self._power_of_two(biased)) for part in parts]
        return parts


class _Extreme(Reducer):
    """Of real numbers."""

    def __init__(self, *details: Any, is_least: bool) -> None:
        super().__init__(*details)
        self._is_least = is_least

    def nothing(self) -> Fields:
        return [self._real.constant(math.inf if self._is_least else -math.inf)]

    def join(self, a: Fields, b: Fields) -> Fields:
        return [self._intrinsic("minimum" if self._is_least else "maximum", a[0], b[0])]


class _Truth(_Extreme):
    def nothing(self) -> Fields:
        return [self._real.constant(self._is_least)]

    def lift(self, number: Fields, index: Value) -> Fields:
        is_true = self._any([self._writer.compare("une", part, self._real.constant(0)) for part in number])
        return self.choose(is_true, [self._real.constant(1)], [self._real.constant(0)])


class _FirstExtreme(_Extreme):
    """NaN beats every number, and a lower index wins a tie."""

    has_index = True

    def nothing(self) -> Fields:
        return [*super().nothing() * self._parts, self._i64.constant(2**63 - 1)]

    def lift(self, number: Fields, index: Value) -> Fields:
        return [*number, index]

    def join(self, a: Fields, b: Fields) -> Fields:
        writer, b_wins = self._writer, self._writer.less(b[-1], a[-1])
        is_earlier = b_wins
        for ours, theirs in reversed(list(zip(a[:-1], b[:-1], strict=True))):
            is_better = writer.compare("olt" if self._is_least else "ogt", theirs, ours)
            b_wins = writer.select(writer.compare("oeq", theirs, ours), b_wins, is_better)
        a_is_nan, b_is_nan = (writer.compare("uno", item[0], item[-2]) for item in (a, b))
        nan_wins = writer.binary("and", b_is_nan, is_earlier)
        return self.choose(writer.select(a_is_nan, nan_wins, self._any([b_is_nan, b_wins])), b, a)

    def integer(self, state: Fields, length: Value) -> Value:
        return state[-1]


def _extreme(writer: FunctionWriter, dtype: np.dtype[Any], parts: int, lanes: int, is_least: bool) -> Reducer:
    return (_Extreme if parts == 1 else _FirstExtreme)(writer, dtype, parts, lanes, is_least=is_least)


class Gives(Enum):
    NUMBER = "real or complex, as the values are"
    REAL = "real"
    INTEGER = "int64"
    TRUTH = "bool"


class Row(NamedTuple):
    make: Callable[[FunctionWriter, np.dtype[Any], int, int], Reducer]
    of_numbers: Gives
    of_conditions: Gives
    needs_points: bool = False


_least, _greatest = (functools.partial(functools.partial, is_least=is_least) for is_least in (True, False))
REDUCERS = {
    "sum": Row(_Sum, Gives.NUMBER, Gives.INTEGER),
    "mean": Row(_Mean, Gives.NUMBER, Gives.REAL),
    "prod": Row(_Product, Gives.NUMBER, Gives.INTEGER),
    "norm": Row(_Norm, Gives.REAL, Gives.REAL),
    "min": Row(_least(_extreme), Gives.NUMBER, Gives.TRUTH, needs_points=True),
    "max": Row(_greatest(_extreme), Gives.NUMBER, Gives.TRUTH, needs_points=True),
    "argmin": Row(_least(_FirstExtreme), Gives.INTEGER, Gives.INTEGER, needs_points=True),
    "argmax": Row(_greatest(_FirstExtreme), Gives.INTEGER, Gives.INTEGER, needs_points=True),
    "any": Row(_greatest(_Truth), Gives.TRUTH, Gives.TRUTH),
    "all": Row(_least(_Truth), Gives.TRUTH, Gives.TRUTH),
}
