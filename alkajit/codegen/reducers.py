"""The arithmetic of each reduction, on scalars or vectors: the same on every target.

A point's value is lifted to a partial result ("partial"). A few of those are joined pairwise, and then added
to an accumulator (`acc`), which may have more fields. Accumulators merge in any order, to give the result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .llvm.values import Type, Value
from .llvm.writer import FunctionWriter

T = TypeVar("T")
Fields = list[Value]  # a partial, an accumulator, or the parts of a number


def pairwise(combine: Callable[[T, T], T], items: Sequence[T]) -> T:
    """Combine the items in a balanced tree, keeping their order."""
    while len(items) > 1:
        items = [*map(combine, items[::2], items[1::2]), *items[len(items) // 2 * 2 :]]
    return items[0]


class Reducer:
    """The base class that emits one reduction's arithmetic. `parts` is 1 for real values, 2 for complex."""

    has_index = False  # whether the last field is a position in the row

    def __init__(self, writer: FunctionWriter, dtype: np.dtype[Any], parts: int, lanes: int) -> None:
        self._writer = writer
        self._parts = parts
        self._format = np.finfo(dtype)
        self._bias = self._format.maxexp - 1
        self._real = Type.of(dtype, lanes)
        self._bits = Type(f"i{self._format.bits}", lanes)
        self._i32, self._i64 = Type("i32", lanes), Type("i64", lanes)

    def identity(self) -> Fields:
        """Return the identity element of `join`."""
        raise NotImplementedError

    def lift(self, number: Fields, index: Value) -> Fields:
        """Turn a point's value into a partial result. `index` is the point's position in its row."""
        return number

    def join(self, a: Fields, b: Fields) -> Fields:
        """Combine two partial results into one."""
        raise NotImplementedError

    def join_in_order(self, a: Fields, b: Fields) -> Fields:
        """As `join`, where no point of `b` comes before one of `a` in the row."""
        return self.join(a, b)

    def empty(self) -> Fields:
        """Return the accumulator of no points. Unless a subclass adds to it, that is the identity."""
        return self.identity()

    def accumulator_of(self, partial: Fields) -> Fields:
        """Convert a partial result to an accumulator, by appending the accumulator's extra fields."""
        return partial + self.empty()[len(partial) :]

    def accumulate(self, acc: Fields, partial: Fields) -> Fields:
        return self.join(acc, partial)

    def merge(self, a: Fields, b: Fields) -> Fields:
        return self.join(a, b)

    def result(self, acc: Fields, length: Value) -> Fields:
        """Compute the final value, as real and any imaginary part, of a row of `length` points."""
        return acc[: self._parts]

    def integer_result(self, acc: Fields, length: Value) -> Value:
        return self._writer.cast("fptosi", self.result(acc, length)[0], self._i64)

    def select(self, condition: Value, if_true: Fields, if_false: Fields) -> Fields:
        return [self._writer.select(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]

    def _clamped(self, value: Value, low: int, high: int) -> Value:
        above = self._writer.intrinsic("smax", value, value.type.constant(low))
        return self._writer.intrinsic("smin", above, value.type.constant(high))

    def _power_of_two(self, biased: Value) -> Value:
        """Build the float with this biased exponent and a zero fraction. An exponent of 0 gives 0."""
        writer = self._writer
        shifted = writer.binary("shl", writer.cast("zext", biased, self._bits), self._format.nmant)
        return writer.cast("bitcast", shifted, self._real)

    def _scaled(self, number: Fields) -> tuple[Value, Fields]:
        """Split a real or complex number exactly into a biased exponent and significands, like frexp."""
        writer, exponents = self._writer, []
        for part in number:
            bits = writer.cast("bitcast", part, self._bits)
            bits = writer.cast("trunc", writer.binary("lshr", bits, self._format.nmant), self._i32)
            exponents.append(writer.binary("and", bits, 2 * self._bias + 1))
        largest = functools.reduce(functools.partial(self._writer.intrinsic, "smax"), exponents)
        exponent = self._clamped(largest, 1, 2 * self._bias - 1)  # so that its inverse is a normal number
        inverse = self._power_of_two(writer.binary("sub", self._i32.constant(2 * self._bias), exponent))
        return exponent, [writer.binary("fmul", part, inverse) for part in number]


class _Sum(Reducer):
    """Compensated sum. An accumulator holds the real and any imaginary total, then their rounding errors."""

    def identity(self) -> Fields:
        return [self._real.constant(0)] * self._parts

    def join(self, a: Fields, b: Fields) -> Fields:
        return [self._writer.binary("fadd", *pair) for pair in zip(a, b, strict=True)]

    def empty(self) -> Fields:
        return [self._real.constant(0)] * 2 * self._parts

    def accumulate(self, acc: Fields, partial: Fields) -> Fields:
        totals, errors = zip(*map(self._add, acc, acc[len(partial) :], partial), strict=True)
        return [*totals, *errors]

    def merge(self, a: Fields, b: Fields) -> Fields:
        half = len(a) // 2
        return self.accumulate(a[:half] + self.join(a[half:], b[half:]), b[:half])

    def result(self, acc: Fields, length: Value) -> Fields:
        half = len(acc) // 2
        return self.join(acc[:half], list(map(self._finite, acc[half:])))

    def integer_result(self, acc: Fields, length: Value) -> Value:
        total, error = (self._writer.cast("fptosi", acc[field], self._i64) for field in (0, self._parts))
        return self._writer.binary("add", total, error)

    def _add(self, total: Value, error: Value, term: Value) -> tuple[Value, Value]:
        """Add a term to a compensated total, by Knuth's two-sum."""
        add, subtract = (functools.partial(self._writer.binary, opcode) for opcode in ("fadd", "fsub"))
        rounded = add(total, term)
        taken = subtract(rounded, total)
        error = add(error, add(subtract(total, subtract(rounded, taken)), subtract(term, taken)))
        if self._format.bits == 64:
            return rounded, error
        # In float32, a few thousand errors would add up to enough for their own roundings to show.
        error = self._finite(error)
        total = add(rounded, error)
        return total, subtract(error, subtract(total, rounded))

    def _finite(self, error: Value) -> Value:
        """Replace a non-finite rounding error by 0: the error of an infinite total is NaN."""
        writer, constant = self._writer, self._real.constant
        is_finite = writer.compare("olt", writer.intrinsic("fabs", error), constant(math.inf))
        return writer.select(is_finite, error, constant(0))


class _Mean(_Sum):
    """Compensated sum, divided by the row's length."""

    def result(self, acc: Fields, length: Value) -> Fields:
        count = self._writer.cast("sitofp", length, Type(self._real.element))
        count = self._writer.with_lanes(count, self._real.lanes)
        return [self._writer.binary("fdiv", total, count) for total in super().result(acc, length)]


class _Norm(Reducer):
    """Euclidean norm, kept as a biased exponent and the sum of squares of the values scaled by it."""

    def __init__(self, writer: FunctionWriter, dtype: np.dtype[Any], parts: int, lanes: int) -> None:
        super().__init__(writer, dtype, parts, lanes)
        self._sum = _Sum(writer, dtype, 1, lanes)

    def identity(self) -> Fields:
        return [self._i32.constant(1), *self._sum.identity()]

    def lift(self, number: Fields, index: Value) -> Fields:
        exponent, parts = self._scaled(number)
        squares = ([self._writer.binary("fmul", part, part)] for part in parts)
        return [exponent, *functools.reduce(self._sum.join, squares)]

    def join(self, a: Fields, b: Fields) -> Fields:
        return self._at_common_scale(self._sum.join, a, b)

    def empty(self) -> Fields:
        return [self._i32.constant(1), *self._sum.empty()]

    def accumulate(self, acc: Fields, partial: Fields) -> Fields:
        return self._at_common_scale(self._sum.accumulate, acc, partial)

    def merge(self, a: Fields, b: Fields) -> Fields:
        return self._at_common_scale(self._sum.merge, a, b)

    def result(self, acc: Fields, length: Value) -> Fields:
        root = self._writer.intrinsic("sqrt", *self._sum.result(acc[1:], length))
        return [self._writer.binary("fmul", root, self._power_of_two(acc[0]))]

    def _at_common_scale(self, combine: Callable[[Fields, Fields], Fields], a: Fields, b: Fields) -> Fields:
        writer, exponent = self._writer, self._writer.intrinsic("smax", a[0], b[0])

        def rescaled(fields: Fields) -> Fields:
            lower = writer.binary("sub", fields[0], exponent)
            biased = writer.binary("add", writer.binary("add", lower, lower), self._bias)
            factor = self._power_of_two(self._writer.intrinsic("smax", biased, self._i32.constant(0)))
            return [writer.binary("fmul", field, factor) for field in fields[1:]]

        return [exponent, *combine(rescaled(a), rescaled(b))]


class _Product(Reducer):
    """Product, kept as a real or complex significand and a separate integer exponent.

    Without the exponent, a thread that got all the 2s of 2, 1/2, 2, 1/2, ... would overflow.
    """

    def identity(self) -> Fields:
        return [*map(self._real.constant, (1, 0)[: self._parts]), self._i64.constant(0)]

    def lift(self, number: Fields, index: Value) -> Fields:
        exponent, parts = self._scaled(number)
        exponent = self._writer.binary("sub", exponent, self._bias)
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

    def result(self, acc: Fields, length: Value) -> Fields:
        writer, (*parts, remaining) = self._writer, acc
        for _ in range(2):  # two full-range scalings take any significand to 0 or infinity
            step = self._clamped(remaining, 1 - self._bias, self._bias)
            remaining = writer.binary("sub", remaining, step)
            biased = writer.cast("trunc", writer.binary("add", step, self._bias), self._i32)
            parts = [writer.binary("fmul", part, self._power_of_two(biased)) for part in parts]
        return parts


class _Extreme(Reducer):
    """Minimum or maximum of real numbers."""

    def __init__(self, *arguments: Any, is_min: bool) -> None:
        super().__init__(*arguments)
        self._is_min = is_min

    def identity(self) -> Fields:
        return [self._real.constant(math.inf if self._is_min else -math.inf)]

    def join(self, a: Fields, b: Fields) -> Fields:
        return [self._writer.intrinsic("minimum" if self._is_min else "maximum", a[0], b[0])]

    def join_in_order(self, a: Fields, b: Fields) -> Fields:
        # Only in float32 has a GPU one instruction that propagates NaN.
        if self._parts == 2 or (self._format.bits == 32 and not self.has_index):
            return self.join(a, b)
        b_wins = self._writer.compare("ult" if self._is_min else "ugt", b[0], a[0])  # also if either is NaN
        return self.select(self._writer.binary("and", b_wins, self._writer.compare("ord", a[0], a[0])), b, a)


class _AnyAll(_Extreme):
    """`any` or `all`, as the maximum or minimum of 0s and 1s."""

    def identity(self) -> Fields:
        return [self._real.constant(self._is_min)]

    def lift(self, number: Fields, index: Value) -> Fields:
        nonzero = [self._writer.compare("une", part, self._real.constant(0)) for part in number]
        is_true = functools.reduce(functools.partial(self._writer.binary, "or"), nonzero)
        return self.select(is_true, [self._real.constant(1)], [self._real.constant(0)])


class _ArgExtreme(_Extreme):
    """Lexicographic minimum or maximum, with its index. NaN beats every number; a lower index wins a tie."""

    has_index = True

    def identity(self) -> Fields:
        return [*super().identity() * self._parts, self._i64.constant(2**63 - 1)]

    def lift(self, number: Fields, index: Value) -> Fields:
        return [*number, index]

    def join(self, a: Fields, b: Fields) -> Fields:
        writer, b_wins = self._writer, self._writer.less(b[-1], a[-1])
        is_earlier = b_wins
        for a_part, b_part in reversed(list(zip(a[:-1], b[:-1], strict=True))):
            is_better = writer.compare("olt" if self._is_min else "ogt", b_part, a_part)
            b_wins = writer.select(writer.compare("oeq", b_part, a_part), b_wins, is_better)
        a_is_nan, b_is_nan = (writer.compare("uno", partial[0], partial[-2]) for partial in (a, b))
        nan_wins = writer.binary("and", b_is_nan, is_earlier)
        return self.select(writer.select(a_is_nan, nan_wins, writer.binary("or", b_is_nan, b_wins)), b, a)

    def integer_result(self, acc: Fields, length: Value) -> Value:
        return acc[-1]


def _extreme(writer: FunctionWriter, dtype: np.dtype[Any], parts: int, lanes: int, is_min: bool) -> Reducer:
    return (_Extreme if parts == 1 else _ArgExtreme)(writer, dtype, parts, lanes, is_min=is_min)


class ResultKind(Enum):
    """The dtype of a reduction's result."""

    NUMBER = "real or complex, as the values are"
    REAL = "real"
    INTEGER = "int64"
    BOOL = "bool"


class ReducerEntry(NamedTuple):
    """An entry of `REDUCERS`: a reducer's constructor, and its result's dtype for numbers and booleans."""

    build: Callable[[FunctionWriter, np.dtype[Any], int, int], Reducer]
    for_numbers: ResultKind
    for_booleans: ResultKind
    needs_points: bool = False  # whether an empty row is an error
    of_no_points: float = 0  # the result if it is not


_min, _max = (functools.partial(functools.partial, is_min=is_min) for is_min in (True, False))
REDUCERS = {
    "sum": ReducerEntry(_Sum, ResultKind.NUMBER, ResultKind.INTEGER),
    "mean": ReducerEntry(_Mean, ResultKind.NUMBER, ResultKind.REAL, of_no_points=math.nan),
    "prod": ReducerEntry(_Product, ResultKind.NUMBER, ResultKind.INTEGER, of_no_points=1),
    "norm": ReducerEntry(_Norm, ResultKind.REAL, ResultKind.REAL),
    "min": ReducerEntry(_min(_extreme), ResultKind.NUMBER, ResultKind.BOOL, needs_points=True),
    "max": ReducerEntry(_max(_extreme), ResultKind.NUMBER, ResultKind.BOOL, needs_points=True),
    "argmin": ReducerEntry(_min(_ArgExtreme), ResultKind.INTEGER, ResultKind.INTEGER, needs_points=True),
    "argmax": ReducerEntry(_max(_ArgExtreme), ResultKind.INTEGER, ResultKind.INTEGER, needs_points=True),
    "any": ReducerEntry(_max(_AnyAll), ResultKind.BOOL, ResultKind.BOOL),
    "all": ReducerEntry(_min(_AnyAll), ResultKind.BOOL, ResultKind.BOOL, of_no_points=1),
}
