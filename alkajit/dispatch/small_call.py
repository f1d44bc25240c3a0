"""Writes the bytecode for small calls like a given one, as far as that is the same for both targets.

The bytecode must check all that the slow path does, and gives the same results from the same kernels.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from alkajit.arrays import Imported
from alkajit.codegen.elements import BFLOAT16
from alkajit.frontend.reading.arguments import Group
from alkajit.frontend.reading.outputs import Arrange
from alkajit.planning.binding.executable import regime_for
from alkajit.planning.binding.native import NativeCall
from alkajit.planning.call_plan import USUAL
from alkajit.planning.flat_layouts import without_shape
from alkajit.runtime.bytecode import instructions as ins
from alkajit.runtime.bytecode.assembler import NUMBER_TYPES, Location, Unusual
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.layout import span, strides_of
from .call import Call, is_direct, launch_arg
from .dispatcher import Dispatcher

_MAX_PAIRS = 4096  # of arrays that must not overlap
_REALS = int, float, np.float64
_SINGLE = {np.dtype(np.float32), np.dtype(np.complex64), BFLOAT16}


@dataclass
class Found:
    """A value of the given call, and where the bytecode finds its like."""

    value: Any  # for a device array, a stand-in with its layout
    location: Location  # of an array's first element, or of a number's object
    array: int | None = None  # the register of the array that it is, or is part of
    axis: int = 0  # of that array, at which its own axes start
    step: int | None = None  # in bytes from each element to the next, if its size may change
    given: Imported | None = None  # a device array itself
    whole: int | None = None  # the register of the object that has the device array's memory


class SmallCall(NativeCall, ABC):
    """The form of a small call. Read each value and any `out`, and then call `plan` and `complete`."""

    def __init__(self, dispatcher: Dispatcher, positional: int, keywords: Sequence[str]) -> None:
        super().__init__(positional, keywords)
        self._dispatcher = dispatcher
        self._values: list[Found] = []
        self._outs: list[Found] = []
        self._out: int | None = None  # the register of the whole `out`
        self._shape: int | None = None  # the first register of the batch shape, if that may change
        self._count = self.reserve()  # the register of the number of points

    def read(self, parameter: Group | int, register: int, value: Any) -> None:
        self._read(parameter, register, value, self._values)

    def read_out(self, containers: Any, register: int, out: Any) -> None:
        """Read `out`. `containers` is the result's nesting, with an integer for each array."""
        self._read(_as_group(containers), register, out, self._outs)
        self._out = register

    def read_stream(self, register: int) -> None:
        raise Unusual

    def plan(self, out_names: Sequence[str]) -> None:
        """Plan the call, and check the numbers' types and the arrays' layouts."""
        dispatcher = self._dispatcher
        values, outs = ([one.given or one.value for one in found] for found in (self._values, self._outs))
        call = Call(dispatcher.names, values, out_names, outs or None, None)
        gpu, self._planned = dispatcher.prepare(call)
        self._plan = plan = self._planned.plan
        args, has_work = list(map(launch_arg, call.values)), all(result.nbytes for result in plan.results)
        if not plan.points or not has_work or not all(is_direct(out, plan) for out in call.outs or ()):
            raise Unusual
        self._executable = self._planned.with_strides(strides_of(call.outs or ()))
        self._accept(call, gpu)
        if regime_for(plan, args) != USUAL:
            raise Unusual
        self._locate_values(call.values)
        for operand in plan.checked_scalars.values():  # so that the host checks give what they did
            self.put(register := self.reserve(), operand)
            self.emit(ins.check_equal, register, float(operand.read(args)))
        for found in self._outs:
            found.step = None if self._shape is None else found.value.itemsize
            self._check_layout(found)
        self.guard = self.words.copy()

    @abstractmethod
    def complete(self, arrange: Arrange) -> None:
        """Run the prologues and the kernel, and return the results in their containers."""

    @abstractmethod
    def _read_array(self, register: int, value: Any, is_out: bool) -> Found | None:
        """Check all of an array but its extents and strides. None if it is no array of this target."""

    @abstractmethod
    def _accept(self, call: Call, gpu: Gpu | None) -> None:
        """Raise `Unusual` unless this target's bytecode can run the call that has been planned."""

    def _read_table(self, register: int, numbers: tuple[Any, ...]) -> Found:
        raise Unusual

    def _unpack(self, register: int, length: int) -> int:
        return self.assign(ins.unpack, register, length, count=length)

    def _read(self, item: Group | int, register: int, value: Any, found: list[Found]) -> None:
        is_out, is_sequence = found is self._outs, type(value) in (list, tuple)
        if array := self._read_array(register, value, is_out):
            self._read_rows(item, array, found)
        elif isinstance(item, Group):
            members = _members(item, len(value) if is_sequence else -1)
            first = self._unpack(register, len(members))
            for number, (member, part) in enumerate(zip(members, tuple(value), strict=False), first):
                self._read(member, number, part, found)
        elif not is_out and is_sequence and item in self._dispatcher.tables:
            found.append(self._read_table(register, tuple(value)))
        elif not is_out and type(value) in NUMBER_TYPES:
            found.append(Found(value, Location(register)))
        else:
            raise Unusual

    def _read_rows(self, item: Group | int, whole: Found, found: list[Found]) -> None:
        if not isinstance(item, Group):
            found.append(whole)
            return
        value, address, array, axis = whole.value, whole.location, whole.array, whole.axis
        members = _members(item, len(value) if value.ndim else -1)
        if value.ndim == 1:
            self.emit(ins.check_axis, array, axis, len(value), value.strides[0])
            rows = [Location(address.register, row * value.strides[0]) for row in range(len(value))]
        else:
            first = self.assign(ins.split_rows, array, address.register, axis, len(value), count=len(value))
            rows = list(map(Location, range(first, first + len(value))))
        for number, (member, row) in enumerate(zip(members, rows, strict=True)):
            given = whole.given and whole.given[number, ...]
            part = Found(value[number, ...], row, array, axis + 1, None, given, whole.whole)
            self._read_rows(member, part, found)

    def _locate_values(self, values: Sequence[Any]) -> None:
        views = self._plan.views
        layouts = [
            view and (one.dtype, one.shape, one.strides) for view, one in zip(views, values, strict=True)
        ]
        is_flat = not self._executable.strides and without_shape(layouts, self._dispatcher.tables)
        # Beside a float32, a float64 of NumPy's gives another precision than a float.
        has_single = any(getattr(value, "dtype", None) in _SINGLE for value in values)
        # A caller that passes some integers may well pass them in other places next time.
        integers = [abs(found.value) for found in self._values if type(found.value) is int]
        limit = self._plan.limit_of_integers_as_floats() if integers and not has_single else 0
        limit *= max(integers, default=0) < limit
        for found, view in zip(self._values, views, strict=True):
            location = found.location
            if limit and found.array is None and type(found.value) in _REALS:
                location = Location(self.assign(ins.read_real, location.register, *_REALS, limit))
                self.small_integers.add(len(self.args))
            elif not view and found.array is None:
                location = self.read_number(location.register, type(found.value), not has_single)
            elif not view:
                location = self.number_at(location, found.value.dtype)
            elif found.array is not None:
                found.step = view.strides[-1] if is_flat and math.prod(view.shape) > 1 else None
                self._check_layout(found)
            elif view.shape:  # a list whose entries are points
                raise Unusual
            self.args.append(location)
        if self._shape is None:
            self.emit(ins.constant, self._count, self._plan.points)

    def _check_layout(self, found: Found) -> None:
        value, array, axis, rank = found.value, found.array, found.axis, len(self._plan.shape)
        if found.step is None:
            for number, extent_and_stride in enumerate(zip(value.shape, value.strides, strict=True), axis):
                self.emit(ins.check_axis, array, number, *extent_and_stride)
            return
        if self._shape is None:
            self._shape = self.assign(ins.read_shape, self._count, array, axis, rank, count=rank)
        self.emit(ins.check_flat, array, axis, value.ndim, self._extents(value.shape[:-rank]), found.step)

    def _extents(self, entries: tuple[int, ...]) -> int:
        """Put the extents of a result in registers: those of its entries, and then the batch shape."""
        if not entries and self._shape is not None:
            return self._shape
        first = self.reserve(len(entries) + len(self._plan.shape))
        for axis, extent in enumerate(entries + self._plan.shape):
            if axis < len(entries) or self._shape is None:
                self.emit(ins.constant, first + axis, extent)
            else:
                self.emit(ins.add, first + axis, self._shape + axis - len(entries), 0)
        return first

    def _check_overlaps(self, on_gpu: bool) -> None:
        """Check that the arrays of `out` are apart, and that each is apart from each input or equal to it."""
        plan = self._plan
        read = [(self._values[n], view) for n in sorted(plan.read_arguments) if (view := plan.views[n])]
        outs = [(found, self._span(found)) for found in self._outs]
        # The items of one vector were found apart, and keep their distances.
        runs = [list(run) for _, run in itertools.groupby(outs, lambda out: out[0].location.register)]
        if len(outs) * (len(read) + len(runs) - 1) > _MAX_PAIRS:
            raise Unusual
        for run, other_run in itertools.combinations(runs, 2):
            for (_, one), (_, other) in itertools.product(run, other_run):
                self.emit(ins.check_apart, one, other, 0)
        for found, view in read if outs else ():
            own, value = self._span(found), found.value
            is_loaded_first = plan.loads_first(on_gpu) and not view.indexed_axes
            layout = is_loaded_first and value.shape == plan.shape and _layout(value)
            for out, other in outs:
                self.emit(ins.check_apart, own, other, int(layout == _layout(out.value)))

    def _span(self, found: Found) -> int:
        """Put an array's lowest address, and the one after its highest, in two registers."""
        (register, offset, _), value, first = found.location, found.value, self.reserve(2)
        ends, steps = span(value), [0, 0]
        if found.step:
            step = found.step * (value.size // self._plan.points)
            steps = [min(step, 0), max(step, 0)]
        for end, (reach, step) in enumerate(zip(ends, steps, strict=True), first):
            self.emit(ins.add, end, register, offset + reach - step * self._plan.points)
            if step:
                self.emit(ins.multiply_add, end, end, self._count, step)
        return first


def _members(group: Group, length: int) -> Sequence[Group | int]:
    """What each of so many values stands for: the group's items, or a matrix's rows."""
    if length == len(group.items):
        return group.items
    if not group.items or length != group.rows:
        raise Unusual
    width = len(group.items) // length
    return [Group(group.items[start : start + width]) for start in range(0, len(group.items), width)]


def _as_group(containers: Any) -> Group | int:
    if isinstance(containers, dict):
        raise Unusual
    return containers if type(containers) is int else Group(list(map(_as_group, containers)))


def _layout(array: Any) -> tuple[object, ...]:
    return array.shape, array.strides, array.itemsize
