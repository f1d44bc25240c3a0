"""Writes the bytecode for small calls on numbers and NumPy arrays, which run on one CPU thread."""

import math
from typing import Any

import numpy as np

from alkajit.codegen.abi import WORD
from alkajit.frontend.reading.outputs import Arrange
from alkajit.planning.binding.launch import Bound, Elementwise
from alkajit.runtime.bytecode import instructions as ins
from alkajit.runtime.bytecode.assembler import Location, Unusual
from alkajit.runtime.cpu.target import cpu_target
from alkajit.runtime.cuda.device import Gpu
from .call import READ_IN_PLACE, Call, launch_arg
from .small_call import Found, SmallCall

_MAX_POINTS = 2**18  # of the given call. One thread takes no more of any kernel.
_MAX_SCRATCH_BYTES = 2**16
_MAX_LISTED = 4096  # entries of a table that is given as a list


class SmallHostCall(SmallCall):
    """The form of a call that runs no Python at all."""

    def complete(self, arrange: Arrange) -> None:
        """Run the prologues and the kernel, and return the results in their containers."""
        prologues, fills, main = self._executable.stages(cpu_target())
        if not isinstance(main, Elementwise):
            raise Unusual
        kernel = self.kernel(main.tiered, self._trip_count, self._most)
        if self._shape is not None or self._plan.points > 1:
            self.emit(ins.check_small, kernel, self._count)
        self._check_overlaps(on_gpu=False)
        self.args += [Location(0)] * len(main.results)  # which no prologue reads
        if prologues and prologues.on_host:
            prologues.on_host.emit(self)
        runs = []
        for launch, _, pitch, arrays, _ in prologues.kernels if prologues else ():
            runs.append(self._prologue(launch, pitch, arrays))
        filling, buffer = list(map(self._fill, fills)), self._buffer(main, self._count)
        addresses = range(buffer + len(main.operands), buffer + len(main.operands) + len(main.results))
        first = 0 if self._outs else self._new_results(addresses)
        for address, found in zip(addresses, self._outs, strict=False):
            self.move(address, found.location)
        for fill, (_, own_buffer, _) in zip(fills, filling, strict=True):
            self.emit(ins.add, own_buffer, addresses[fill.results.start - main.results.start], 0)
        # Every object has now been read, so the kernels may release the GIL.
        for run in (*runs, *filling, (kernel, buffer, self._count)):
            self.emit(ins.run, *run, 1)
        self.finish(self._arranged(first, arrange) if self._out is None else self._out)

    def _read_array(self, register: int, value: Any, is_out: bool) -> Found | None:
        if type(value) is not np.ndarray:
            return None
        if value.dtype not in READ_IN_PLACE or not value.flags.aligned:
            raise Unusual
        flags = ins.ALIGNED | ins.WRITEABLE * is_out
        checks = np.ndarray, value.dtype.type, value.ndim, flags | ins.WARNS_ON_WRITE * is_out, flags
        return Found(value, Location(self.assign(ins.read_array, register, *checks)), register)

    def _read_table(self, register: int, numbers: tuple[Any, ...]) -> Found:
        """Copy a list of numbers to registers, as the array that NumPy would make of it."""
        kinds = set(map(type, numbers))
        if not 0 < len(numbers) <= _MAX_LISTED or not kinds <= {float, np.float64, int}:
            raise Unusual
        if any(type(number) is int and abs(number) >= 2**53 for number in numbers):
            raise Unusual
        items = self.assign(ins.unpack, register, len(numbers), count=len(numbers))
        first = self.reserve(len(numbers))
        for place, number in enumerate(numbers):
            if kinds == {int}:
                self.emit(ins.read_int, first + place, items + place, int)
            else:
                self.move(first + place, self.read_number(items + place, type(number), accepts_twin=True))
        table = np.array(numbers, np.int64 if kinds == {int} else np.float64)
        return Found(table, Location(self.assign(ins.address_of, first)))

    def _accept(self, call: Call, gpu: Gpu | None) -> None:
        if gpu or self._plan.points > _MAX_POINTS:
            raise Unusual
        self._trip_count = self._plan.trip_count(list(map(launch_arg, call.values)))
        self._most = self._dispatcher.host_runner(self._planned).most_points_on_cpu(self._trip_count)

    def _prologue(self, launch: Bound, pitch: int, arrays: int) -> tuple[int, int, int]:
        """Prepare a prologue kernel that writes to registers. Return the operands that run it."""
        if pitch * arrays > _MAX_SCRATCH_BYTES or not isinstance(launch, Elementwise):
            raise Unusual
        scratch = self.assign(ins.address_of, self.reserve(-(-pitch * arrays // WORD)))
        self.args += [Location(scratch, pitch * number) for number in range(arrays)]
        count = self.assign(ins.constant, math.prod(launch.packer.extents))
        buffer = self._buffer(launch, count)
        for register, number in enumerate(launch.results, buffer + len(launch.operands)):
            self.move(register, self.args[number])
        self.emit(ins.check_small, kernel := self.kernel(launch.tiered, self._trip_count), count)
        return kernel, buffer, count

    def _fill(self, launch: Elementwise) -> tuple[int, int, int]:
        """Prepare the kernel that zeroes a result, but for its address. Return the operands that run it."""
        count, entries = self.assign(ins.constant, 0), math.prod(launch.packer.extents) // self._plan.points
        self.emit(ins.multiply_add, count, count, self._count, entries)
        self.emit(ins.check_small, kernel := self.kernel(launch.tiered), count)
        return kernel, self._buffer(launch, count), count

    def _buffer(self, launch: Elementwise, count: int) -> int:
        """Fill in a kernel's argument buffer, but for the addresses of its results."""
        packer = launch.packer
        packer = packer.with_tile(packer.extents[-1:]) if len(packer.extents) > 1 else packer
        words = memoryview(packer.pack([0] * len(packer.slots))).cast("q")
        first, sizes = self.reserve(len(words)), len(packer.slots)
        for register, (operand, code) in enumerate(zip(launch.operands, packer.slots, strict=False), first):
            self.put(register, operand)
            if code == "f":
                self.emit(ins.to_float32, register)
        self.emit(ins.add, first + sizes, count, 0)
        for place in range(sizes + 1, len(words)):
            self.emit(ins.constant, first + place, words[place])
        return first

    def _new_results(self, addresses: range) -> int:
        """Allocate the results in consecutive registers, and return the first."""
        plan, results = self._plan, self._plan.results
        first, arrays = self.reserve(len(results)), [result for result in results if result.shape]
        point_bytes = sum(result.nbytes for result in arrays) // plan.points
        block = self.new_block(len(arrays), self._count, point_bytes) if arrays else 0
        shapes = {result.shape for result in arrays}
        extents = {shape: self._extents(shape[: len(shape) - len(plan.shape)]) for shape in shapes}
        for to, (address, result) in enumerate(zip(addresses, results, strict=True), first):
            shape, dtype = result
            if shape:
                sizes = len(shape), extents[shape], self._count, result.nbytes // plan.points
                self.new_view(to, address, block, dtype, *sizes)
            elif dtype.kind == "b":
                self.emit(ins.address_of, address, to)
            else:
                self.new_scalar(to, address, dtype.type)
        return first

    def _arranged(self, first: int, arrange: Arrange) -> int:
        """Put the results into their containers, and return the register of the outermost."""
        results = self._plan.results
        for register, (shape, dtype) in enumerate(results, first):
            if not shape and dtype.kind == "b":
                self.emit(ins.choose, register, np.True_, np.False_)
        if _is_plain(containers := arrange(range(len(results)))):
            return self._build(containers, first)
        return self.assign(ins.apply, arrange, self._build(list(range(len(results))), first), 1)

    def _build(self, part: Any, first: int) -> int:
        """Build nested lists and tuples of results, each given by its number. Return the register."""
        if type(part) is int:
            return first + part
        members = [self._build(member, first) for member in part]
        start = members[0] if members else 0
        if members != list(range(start, start + len(members))):
            start = self.reserve(len(members))
            for register, member in enumerate(members, start):
                self.emit(ins.add, register, member, 0)
        return self.assign(ins.new_list if type(part) is list else ins.new_tuple, start, len(members))


def _is_plain(containers: Any) -> bool:
    return type(containers) is int or (type(containers) in (list, tuple) and all(map(_is_plain, containers)))
