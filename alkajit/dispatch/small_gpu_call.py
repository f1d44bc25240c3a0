"""Writes the bytecode for small calls on numbers and the device arrays of one library.

It checks the values, and works out the kernel's operands. The launcher of the fast paths, which is Python,
then allocates the results, orders the streams and launches.
"""

import functools
import math
from typing import Any, cast

from alkajit.arrays import adapter_of, import_array
from alkajit.arrays.adapter import StreamOrderedAdapter
from alkajit.frontend.reading.outputs import Arrange
from alkajit.planning.binding.launch import Bound
from alkajit.runtime.bytecode import instructions as ins
from alkajit.runtime.bytecode.assembler import Location, Unusual
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.cuda.target import GpuKernel, GpuTarget
from alkajit.runtime.layout import ShapeDtype, stand_in
from alkajit.runtime.target import Run
from .call import Call
from .gpu_fast_path import Work, bytes_per_point, launcher_for, only_launch
from .small_call import Found, SmallCall

_MAX_POINTS = 2**31  # so that no grid has too many blocks
_SHAPES_KEPT = 512


class SmallGpuCall(SmallCall):
    """The form of a call that runs one compiled elementwise kernel on a GPU."""

    _adapter: StreamOrderedAdapter | None = None
    _stream: int | None = None  # the register of `stream`
    _checked_state: tuple[object, ...] = ()  # the getters of it that the form calls

    def read_stream(self, register: int) -> None:
        self._stream = register

    def complete(self, arrange: Arrange) -> None:
        main, plan = self._main, self._plan
        self._check_overlaps(on_gpu=True)
        self.emit(ins.check_less, self._count, _MAX_POINTS)
        self.args += [Location(0)] * len(main.results)  # which no prologue reads
        prologues = self._executable.stages(GpuTarget(self._gpu)).prologues
        if prologues and prologues.on_host:
            prologues.on_host.emit(self)

        # The launch arguments are the kernel's operands, the number of points, and the results' addresses.
        count, first = len(main.operands), self.reserve(len(main.operands) + 1 + len(self._outs))
        for register, operand in enumerate(main.operands, first):
            self.put(register, operand)
            self.emit(ins.new_int if operand.view else ins.new_float, register, register)
        self.emit(ins.new_int, first + count, self._count)
        for register, found in enumerate(self._outs, first + count + 1):
            self.move(register, found.location)
            self.emit(ins.new_int, register, register)
        sources = [*range(count), *range(count + 1, count + 1 + len(main.results))]
        kernel = cast(GpuKernel, main.tiered.native)
        if self._shape is None:
            run: Run | None = kernel(main.packer, sources, plan.points)
        else:
            run = kernel.bind_any_count(main.packer, [*sources, count])
        if not run:
            raise Unusual

        given, outs, args, named, work = range(start := self.reserve(5), start + 5)
        self._list(given, [*self._values, *self._outs])
        if self._outs:
            self._list(outs, self._outs)
        else:
            self.emit(ins.constant, outs, None)
        self.emit(ins.new_list, args, first, count + 1 + len(self._outs))
        if self._stream is None:
            self.emit(ins.constant, named, None)
        else:
            self.emit(ins.add, named, self._stream, 0)
        self._find_work(work, Bound(run))
        results = self.assign(ins.apply, self._launcher, start, 5)
        self.emit(ins.check_type, results, list, list)  # or it has declined
        self.finish(self.assign(ins.apply, arrange, results, 1) if self._out is None else self._out)

    def _unpack(self, register: int, length: int) -> int:
        first = super()._unpack(register, length)
        for item in range(first, first + length):
            self.emit(ins.keep, item)  # Python runs before the launch, and another thread may change the list
        return first

    def _read_array(self, register: int, value: Any, is_out: bool) -> Found | None:
        if not isinstance(adapter := adapter_of(value), StreamOrderedAdapter):
            return None
        imported = import_array("an array", value)
        if not imported or not isinstance(view := imported.array, GpuView):
            raise Unusual
        if adapter is not (self._adapter or adapter) or not adapter.supports_fast_path(value, view):
            raise Unusual
        if not (getters := adapter.getters(value)):
            raise Unusual
        self._adapter = adapter
        self.emit(ins.check_type, register, type(value), type(value))
        part = register
        if getters.part:
            part, value = self._get(getters.part, register), getters.part(value)
        for getter in getters.others:
            self._expect(self._get(getter, part), getter(value))
        for of_state in getters.of_state:
            if of_state not in self._checked_state:
                self._checked_state += (of_state,)
                self._expect(self.assign(ins.try_apply, of_state, 0, 0, Exception), of_state())
        shape, strides = self._get(getters.shape, part), self._get(getters.strides, part)
        self.emit(ins.check_type, shape, tuple, type(getters.shape(value)))
        self.emit(ins.check_type, strides, tuple, tuple)
        rank, itemsize = len(view.shape), view.dtype.itemsize
        sizes = rank, getters.stride_unit, itemsize
        array = self.assign(ins.read_layout, shape, strides, *sizes, int, count=3 + 2 * rank)
        address = self.assign(ins.read_int, self._get(getters.address, part), int)
        self.emit(ins.check_address, address, itemsize)
        return Found(stand_in(view, view.ptr), Location(address), array, given=imported, whole=register)

    def _get(self, getter: object, register: int) -> int:
        return self.assign(ins.try_apply, getter, register, 1, Exception)

    def _expect(self, register: int, expected: object) -> None:
        if type(expected) is int:
            self.emit(ins.check_equal, self.assign(ins.read_int, register, int), expected)
        else:
            self.emit(ins.check_same, register, expected)

    def _accept(self, call: Call, gpu: Gpu | None) -> None:
        if not gpu or not self._adapter or call.host_arrays:
            raise Unusual
        if not (main := only_launch(self._executable, gpu)) or not main.tiered.compiled_if_wanted():
            raise Unusual
        self._gpu, self._main, self._launcher = gpu, main, launcher_for(call, gpu, self._adapter)
        self._bytes_per_point = bytes_per_point(call, self._plan)

    def _list(self, to: int, values: list[Found]) -> None:
        """List the arrays that these values are part of, with None for each number."""
        first = self.reserve(len(values))
        for register, found in enumerate(values, first):
            if found.whole is None:
                self.emit(ins.constant, register, None)
            else:
                self.emit(ins.add, register, found.whole, 0)
        self.emit(ins.new_list, to, first, len(values))

    def _find_work(self, to: int, bound: Bound) -> None:
        """Put the launcher's `Work` in a register. It depends on the batch shape, if that may change."""
        adapter, gpu, bytes_per_point, rank = (
            self._adapter,
            self._gpu,
            self._bytes_per_point,
            len(self._plan.shape),
        )
        entries = (
            []
            if self._outs
            else [(one.shape[: len(one.shape) - rank], one.dtype) for one in self._plan.results]
        )
        assert adapter

        @functools.lru_cache(_SHAPES_KEPT)
        def work_for(*shape: int) -> Work:
            specs = [ShapeDtype(leading + shape, dtype) for leading, dtype in entries]
            return adapter.allocator(specs, gpu), bound, round(bytes_per_point * math.prod(shape))

        if self._shape is None:
            self.emit(ins.constant, to, work_for(*self._plan.shape))
            return
        first = self.reserve(rank)
        for axis in range(rank):
            self.emit(ins.new_int, first + axis, self._shape + axis)
        self.emit(ins.apply, to, work_for, first, rank)
