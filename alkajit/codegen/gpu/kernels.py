"""What the kernels of a GPU share, and the two that take no frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alkajit.codegen.abi import WORD, ArgumentReader, Signature
from alkajit.codegen.body import Body
from alkajit.codegen.llvm.writer import GLOBAL, I32, I64, POINTER, FunctionWriter, Type, Value
from alkajit.codegen.ptx import nvptx
from alkajit.codegen.schedule import schedule
from alkajit.ir import Program
from .hooks import DIALECT

ENTRY = "alkajit_kernel"  # of those that take a frame
FLAT_ENTRY = "alkajit_eval"
COPY_ENTRY = "alkajit_copy"
PDL_CAPABILITY = 90


def open_kernel(
    entry: str, signature: Signature, inputs: Sequence[int], most_registers: int | None = None
) -> tuple[FunctionWriter, ArgumentReader]:
    """Its only parameter is the frame."""
    inline = not signature.is_buffer_in_memory
    # Without the last attribute, each thread of a kernel in parts would copy the frame.
    by_value = f'ptr byval([{signature.buffer_size // WORD} x i64]) align 8 "nvvm.grid_constant"'
    parameter = by_value if inline else GLOBAL
    limit = f' "nvvm.maxnreg"="{most_registers}"' if most_registers else ""
    writer = FunctionWriter(f"ptx_kernel void @{entry}({parameter} %frame){limit}")
    frame = writer.parameter(POINTER if inline else GLOBAL, "%frame")
    return writer, ArgumentReader(writer, frame, signature, inputs, GLOBAL)


def compile_kernel(kernel: FunctionWriter, capability: int, *, keep_llvm_ir: bool = False) -> nvptx.Compiled:
    """Where a GPU can start it while the kernel before still runs, it begins by waiting for that one.

    LLVM and ptxas may move an invariant load ahead of the wait, so each must lie behind a branch.
    """
    if capability >= PDL_CAPABILITY:
        instructions = "griddepcontrol.launch_dependents; griddepcontrol.wait;"
        kernel.opening.append(f'call void asm sideeffect "{instructions}", "~{{memory}}"()')
    return nvptx.compile_ptx(kernel, capability, keep_llvm_ir=keep_llvm_ir)


def point_body(writer: FunctionWriter, program: Program, dtype: np.dtype[Any]) -> Body:
    return Body(writer, program, schedule(program, dict.fromkeys(program.inputs, 0), 1), dtype, DIALECT)


def flat_kernel(program: Program, dtype: np.dtype[Any]) -> FunctionWriter:
    """`alkajit_eval(out, in, n)`, with a grid-stride loop so that any one-dimensional launch covers n.

    It loads all of a point's inputs before it stores an output, so an output may be an input's memory.
    """
    writer = FunctionWriter(f"ptx_kernel void @{FLAT_ENTRY}(ptr %out, ptr %in, i64 %n)")
    out, columns = (
        writer.cast("addrspacecast", writer.parameter(POINTER, name), GLOBAL) for name in ("%out", "%in")
    )
    count, real = writer.parameter(I64, "%n"), Type.of(dtype)
    with writer.loop(thread_index(writer), count, thread_count(writer)) as loop:

        def address(base: Value, row: int) -> Value:
            element = writer.binary("add", writer.binary("mul", count, I64.constant(row)), loop.index)
            return writer.offset(base, writer.binary("mul", element, I64.constant(dtype.itemsize)))

        def store(number: int, value: Value) -> None:
            is_truth = value.type.element == "i1"
            writer.store(address(out, number), writer.cast("uitofp", value, real) if is_truth else value)

        inputs = {number: writer.load(real, address(columns, number)) for number in program.inputs}
        point_body(writer, program, dtype).bind(inputs.__getitem__, store)
    return writer


def copy_kernel(rank: int, itemsize: int) -> FunctionWriter:
    """Copies between strided arrays, one element in each thread.

    Its parameters are the number of elements, both addresses, and for each axis from the last, the
    extent and both strides. The destination comes before the source.
    """
    names = [f"%word{number}" for number in range(3 + 3 * rank)]
    writer = FunctionWriter(f"ptx_kernel void @{COPY_ENTRY}({', '.join(f'i64 {name}' for name in names)})")
    count, *words = (writer.parameter(I64, name) for name in names)
    index = thread_index(writer)
    with writer.only_if(writer.less(index, count)):
        addresses = [writer.cast("inttoptr", word, GLOBAL) for word in words[:2]]
        for start in range(2, len(words), 3):
            extent, *strides = words[start : start + 3]
            coordinate = index if start + 3 == len(words) else writer.binary("urem", index, extent)
            index = writer.binary("udiv", index, extent)
            addresses = [
                writer.offset(address, writer.binary("mul", coordinate, stride))
                for address, stride in zip(addresses, strides, strict=True)
            ]
        writer.store(addresses[0], writer.load(Type(f"i{8 * itemsize}"), addresses[1]))
    return writer


def thread_index(writer: FunctionWriter, points_per_thread: int = 1) -> Value:
    """Of the thread's first point."""
    block_points = writer.binary("mul", register(writer, "ntid"), I64.constant(points_per_thread))
    block_start = writer.binary("mul", register(writer, "ctaid"), block_points)
    return writer.binary("add", block_start, register(writer, "tid"))


def thread_count(writer: FunctionWriter) -> Value:
    return writer.binary("mul", register(writer, "nctaid"), register(writer, "ntid"))


def register(writer: FunctionWriter, name: str) -> Value:
    """Widened before any arithmetic: a grid can have more than 2**32 threads."""
    return writer.cast("zext", writer.call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.x", []), I64)
