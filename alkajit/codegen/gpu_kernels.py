"""The kernels that surround the body on a GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir import Program
from . import libdevice
from .body import Body, Dialect, Table
from .frame import MOST_PRELOADED, WORD, Frame, Signature
from .results import ResultWriter, find_entries
from .schedule import Schedule, schedule
from .writer import I32, I64, POINTER, VOID, FunctionWriter, Type, Value

MAP_ENTRY = "alkajit_map"
FLAT_ENTRY = "alkajit_eval"
COPY_ENTRY = "alkajit_copy"
# What every architecture allows for parameters. A larger frame is passed by its address on the device.
LARGEST_INLINE_FRAME = 4096

_BYTES_IN_FLIGHT = 64  # per thread, to cover the latency of the fastest memory
_LIGHT_THREAD_COST = 400  # past it, arithmetic covers that latency, and more code only compiles slower
_MOST_POINTS_PER_THREAD = 4
_GLOBAL = Type("ptr addrspace(1)")


def points_per_thread(program: Program, signature: Signature) -> int:
    """A light kernel waits on memory, and needs several points to have enough loads in flight."""
    loaded = sum(array.dtype.itemsize for array in signature.operands if array)
    by_memory, cost = _BYTES_IN_FLIGHT // max(loaded, 1), program.cost + len(program.outputs)
    return max(1, min(by_memory, _LIGHT_THREAD_COST // cost, _MOST_POINTS_PER_THREAD))


def map_kernel(program: Program, signature: Signature) -> FunctionWriter:
    """Launch a thread for every `points_per_thread` points. The only parameter is the frame."""
    inline = signature.frame_size <= LARGEST_INLINE_FRAME
    parameter = f"ptr byval([{signature.frame_size // WORD} x i64]) align 8" if inline else _GLOBAL
    writer = FunctionWriter(f"ptx_kernel void @{MAP_ENTRY}({parameter} %frame)")
    frame = Frame(
        writer, writer.parameter(POINTER if inline else _GLOBAL, "%frame"), signature, program.inputs, _GLOBAL
    )
    plan, arrays = _schedule(program), [number for number, array in frame.operands.items() if array]

    entries = find_entries(program, signature)

    def load_point(index: Value) -> Callable[[], None]:
        body, coordinates = Body(writer, program, plan, signature.dtype, _DIALECT), frame.coordinates(index)

        @functools.cache
        def read(number: int) -> Value | Table:
            if not frame.operands[number]:
                return frame.scalar(number)
            array = frame.array(number)
            address, dtype = frame.element(array, coordinates), array.type.dtype
            if array.axes:
                return array.table_at(address)
            return body.convert(writer.load(Type.of(dtype), address), dtype)

        for number in arrays if len(arrays) <= MOST_PRELOADED else ():
            read(number)
        store = functools.partial(_store, writer)
        return lambda: body.bind(read, ResultWriter(writer, entries, frame, index, 0, store).store)

    points = points_per_thread(program, signature)
    indices = [_thread_index(writer, points)]
    with writer.only_if(writer.less(indices[0], frame.count)):
        while len(indices) < points:
            # A block apart, so that accesses coalesce. Past the end, the thread repeats its last point.
            following = writer.binary("add", indices[-1], _register(writer, "ntid"))
            inside = writer.less(following, frame.count)
            indices.append(writer.select(inside, following, indices[-1]))
        for compute in [load_point(index) for index in indices]:
            compute()
    return writer


def flat_kernel(program: Program, dtype: np.dtype[Any]) -> FunctionWriter:
    """`alkajit_eval(out, in, n)`, with a grid-stride loop so that any one-dimensional launch covers n.

    It loads all of a point's inputs before it stores an output, so an output may be an input's memory.
    """
    writer = FunctionWriter(f"ptx_kernel void @{FLAT_ENTRY}(ptr %out, ptr %in, i64 %n)")
    out, columns = (
        writer.cast("addrspacecast", writer.parameter(POINTER, name), _GLOBAL) for name in ("%out", "%in")
    )
    count, real = writer.parameter(I64, "%n"), Type.of(dtype)
    threads = writer.binary("mul", _register(writer, "nctaid"), _register(writer, "ntid"))
    with writer.loop(_thread_index(writer), count, threads) as loop:

        def address(base: Value, row: int) -> Value:
            element = writer.binary("add", writer.binary("mul", count, I64.constant(row)), loop.index)
            return writer.offset(base, writer.binary("mul", element, I64.constant(dtype.itemsize)))

        def store(number: int, value: Value) -> None:
            is_truth = value.type.element == "i1"
            _store(writer, address(out, number), writer.cast("uitofp", value, real) if is_truth else value)

        inputs = {number: writer.load(real, address(columns, number)) for number in program.inputs}
        Body(writer, program, _schedule(program), dtype, _DIALECT).bind(inputs.__getitem__, store)
    return writer


def copy_kernel(rank: int, itemsize: int) -> FunctionWriter:
    """Copies between strided arrays, one element in each thread.

    Its parameters are the number of elements, both addresses, and for each axis from the last, the
    extent and both strides. The destination comes before the source.
    """
    names = [f"%word{number}" for number in range(3 + 3 * rank)]
    writer = FunctionWriter(f"ptx_kernel void @{COPY_ENTRY}({', '.join(f'i64 {name}' for name in names)})")
    count, *words = (writer.parameter(I64, name) for name in names)
    index = _thread_index(writer)
    with writer.only_if(writer.less(index, count)):
        addresses = [writer.cast("inttoptr", word, _GLOBAL) for word in words[:2]]
        for start in range(2, len(words), 3):
            extent, *strides = words[start : start + 3]
            coordinate = index if start + 3 == len(words) else writer.binary("urem", index, extent)
            index = writer.binary("udiv", index, extent)
            addresses = [
                writer.offset(address, writer.binary("mul", coordinate, stride))
                for address, stride in zip(addresses, strides, strict=True)
            ]
        _store(writer, addresses[0], writer.load(Type(f"i{8 * itemsize}"), addresses[1]))
    return writer


def _schedule(program: Program) -> Schedule:
    return schedule(program, dict.fromkeys(program.inputs, 0), 1)


def _thread_index(writer: FunctionWriter, points_per_thread: int = 1) -> Value:
    """Of the thread's first point."""
    block_points = writer.binary("mul", _register(writer, "ntid"), I64.constant(points_per_thread))
    block_start = writer.binary("mul", _register(writer, "ctaid"), block_points)
    return writer.binary("add", block_start, _register(writer, "tid"))


def _register(writer: FunctionWriter, name: str) -> Value:
    """Widened before any arithmetic: a grid can have more than 2**32 threads."""
    return writer.cast("zext", writer.call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.x", []), I64)


def _store(writer: FunctionWriter, address: Value, value: Value) -> Value:
    return writer.emit(VOID, f"store {value}, {address}")


def _call_libdevice(writer: FunctionWriter, name: str, operands: Sequence[Value]) -> Value:
    return writer.call(operands[0].type, libdevice.PREFIX + name, operands)


def _pin(writer: FunctionWriter, value: Value) -> Value:
    """libdevice's functions branch, and LLVM sinks arithmetic past branches.

    A sum of many calls would be added up after the last one, with every term held in a register.
    """
    register = "d" if value.type.element == "double" else "f"
    return writer.emit(VOID, f'call void asm sideeffect "", "{register}"({value})')


_DIALECT = Dialect(0, _GLOBAL, _call_libdevice, _pin)
