"""The stores that put an elementwise kernel's outputs into its results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Constant, Program
from alkajit.ir.routine import Element, Result
from .abi import ArgumentReader, ArrayOperand, Signature
from .elements import FLOAT64
from .llvm.values import I64, ONE, ZERO, Type, Value

StoreAt = Callable[[Value, Value], object]  # takes an address and a value
# Maps a strided result's number to that array at the point's first entry, and the way to store there.
LocateResult = Callable[[int], tuple[ArrayOperand, StoreAt]]
_MIN_FILLED_ZEROS = 256  # a sparse result is cleared by a loop, rather than by a store for each zero


def element_dtype(result: Result, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of a result's array, for a kernel that computes in `dtype`."""
    if result.element is Element.COMPLEX:
        return np.promote_types(dtype, np.complex64)
    if result.element is Element.DOUBLE:
        return FLOAT64
    return np.dtype(bool) if result.element is Element.BOOL else dtype


class StorePlan(NamedTuple):
    """The result entries that a kernel stores one by one, and the sparse results that it first zeroes."""

    # By program output: its result, its entry in that result, and all that entry's outputs (two if complex).
    stored: dict[int, tuple[int, int, range]]
    cleared: list[int]  # the sparse results, whose zeros are not in `stored`


def plan_stores(program: Program, signature: Signature) -> StorePlan:
    zero = Constant.of(0)
    zeros = {position for position, node in enumerate(program.nodes) if node.constant == zero}
    plan, start = StorePlan({}, []), 0
    for number, result in enumerate(signature.results):
        parts = 2 if result.element is Element.COMPLEX else 1
        starts = range(start, start := start + parts * len(result.computed), parts)
        nonzero = [first for first in starts if not zeros.issuperset(program.outputs[first : first + parts])]
        is_zeroed = result.nonzeros is not None
        is_sparse = is_zeroed or len(starts) - len(nonzero) >= max(len(nonzero), _MIN_FILLED_ZEROS)
        if is_sparse and not is_zeroed:
            plan.cleared.append(number)
        for first in nonzero if is_sparse else starts:
            outputs, entry = range(first, first + parts), result.computed[starts.index(first)]
            plan.stored.update(dict.fromkeys(outputs, (number, entry, outputs)))
    return plan


def plan_fused_stores(program: Program, signature: Signature) -> StorePlan:
    """Plan a reduction's stores for the calls that are fused with it. They take the last outputs."""
    plan, end = StorePlan({}, []), len(program.outputs)
    for number, array in reversed(list(enumerate(signature.strided_results))):
        outputs = range(end - (2 if array.dtype.kind == "c" else 1), end)
        plan.stored.update(dict.fromkeys(outputs, (number, 0, outputs)))
        end = outputs.start
    return plan


class ResultWriter:
    """Emits the stores of the outputs of the point, or the vector of points, at `index`.

    If the signature has strided results, `locate` takes the place of `index` and `store`.
    The constructor zeroes the sparse results. Those may alias an input, so emit the loads first.
    """

    def __init__(
        self,
        args: ArgumentReader,
        plan: StorePlan,
        index: Value,
        lanes: int,
        store: StoreAt,
        locate: LocateResult | None = None,
    ) -> None:
        self._writer = args.writer
        self._args = args
        self._stored = plan.stored
        self._index = index
        self._store = store
        self._locate = locate
        self._known: dict[int, Value] = {}
        for number in plan.cleared:
            self._clear(number, lanes)

    def store(self, number: int, value: Value) -> None:
        if number not in self._stored:
            return
        result, entry, outputs = self._stored[number]
        self._known[number] = value
        if not all(output in self._known for output in outputs):
            return
        if len(outputs) == 2:
            value = self._writer.interleave(*(self._known[output] for output in outputs))
        elif value.type.element == "i1":
            value = self._writer.cast("zext", value, Type("i8", value.type.lanes))
        self._store_entry(result, I64.constant(entry), value)

    def _clear(self, number: int, lanes: int) -> None:
        result = self._args.signature.results[number]
        part = np.dtype(np.uint8) if result.element is Element.BOOL else self._args.signature.dtype
        zero = Type.of(part, lanes).constant(0)
        value = self._writer.interleave(zero, zero) if result.element is Element.COMPLEX else zero
        with self._writer.loop(ZERO, I64.constant(result.entries), ONE) as entries:
            self._store_entry(number, entries.index, value)

    def _store_entry(self, number: int, entry: Value, value: Value) -> None:
        writer, args, results = self._writer, self._args, self._args.signature.results
        if not args.signature.strided_results:
            result = results[number]
            size = element_dtype(result, args.signature.dtype).itemsize
            address = writer.advance(args.result_address(I64.constant(number)), self._index, size)
            if result.shape:
                address = writer.advance(address, writer.binary("mul", args.count, size), entry)
            self._store(address, value)
            return
        assert self._locate
        array, store = self._locate(number)
        address = array.address
        for axis, (_, stride) in reversed(list(enumerate(array.axes))):  # one axis stands for all, if merged
            extent = results[number].shape[axis]
            address = writer.advance(address, writer.binary("urem", entry, extent) if axis else entry, stride)
            entry = writer.binary("udiv", entry, extent) if axis else entry
        store(address, value)
