"""What all GPU kernels share, and the two that take no argument buffer: the flat kernel and the copy."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from alkajit.codegen.abi import WORD, ArgumentReader, Signature
from alkajit.codegen.body import Body
from alkajit.codegen.llvm.parts import ON_GPU, KernelWriter
from alkajit.codegen.llvm.values import GLOBAL, I32, I64, POINTER, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx import nvptx
from alkajit.codegen.schedule import schedule_point
from alkajit.codegen.target_hooks import TargetHooks
from alkajit.ir import Program
from .hooks import HOOKS
from .preparation import prepare_for_gpu

ENTRY = "alkajit_kernel"  # the name of every kernel that takes an argument buffer
FLAT_ENTRY = "alkajit_eval"
COPY_ENTRY = "alkajit_copy"
BLOCK = 128  # threads. Smaller blocks are bound by their launch rate; larger ones waste registers.
PDL_CAPABILITY = 90  # the first with programmatic dependent launch


def open_kernel(signature: Signature, inputs: Sequence[int]) -> tuple[KernelWriter, ArgumentReader]:
    """Begin a GPU kernel whose only parameter is the argument buffer. Return its writer and its arguments."""
    inline = not signature.is_buffer_in_memory
    # Without the last attribute, each thread of a kernel in parts would copy the buffer.
    by_value = f'ptr byval([{signature.buffer_size // WORD} x i64]) align 8 "nvvm.grid_constant"'
    parameter = by_value if inline else GLOBAL
    writer = KernelWriter(f"ptx_kernel void @{ENTRY}({parameter} %frame)", ON_GPU)
    base = writer.parameter(POINTER if inline else GLOBAL, "%frame")
    return writer, ArgumentReader(writer, base, signature, inputs, GLOBAL)


def limit_registers(kernel: FunctionWriter, count: int) -> None:
    kernel.opening[0] = kernel.opening[0].replace(" nounwind", f' "nvvm.maxnreg"="{count}" nounwind')


def compile_kernel(kernel: FunctionWriter, capability: int, **options: Any) -> nvptx.Compiled:
    """Compile a kernel to PTX. With programmatic dependent launch, it first waits for the previous kernel.

    LLVM and ptxas may move an invariant load ahead of the wait, so each must lie behind a branch.
    """
    if capability >= PDL_CAPABILITY:
        instructions = "griddepcontrol.launch_dependents; griddepcontrol.wait;"
        kernel.opening.append(f'call void asm sideeffect "{instructions}", "~{{memory}}"()')
    return nvptx.compile_ptx(kernel, capability, **options)


def point_body(
    writer: FunctionWriter,
    program: Program,
    dtype: np.dtype[Any],
    uniform: Container[int] = (),
    hooks: TargetHooks = HOOKS,
) -> Body:
    return Body(writer, program, schedule_point(program, uniform), dtype, hooks)


def flat_kernel(program: Program, dtype: np.dtype[Any], capability: int) -> FunctionWriter:
    """Write `alkajit_eval(out, in, n)`, with a grid-stride loop so that any one-dimensional launch covers n.

    It loads all of a point's inputs before it stores an output, so an output may be an input's memory.
    """
    program = prepare_for_gpu(program, dtype, set(program.inputs), {}, capability)
    writer = KernelWriter(f"ptx_kernel void @{FLAT_ENTRY}(ptr %out, ptr %in, i64 %n)", ON_GPU)
    pointers = (writer.parameter(POINTER, name) for name in ("%out", "%in"))
    out, columns = (writer.cast("addrspacecast", pointer, GLOBAL) for pointer in pointers)
    count, real = writer.parameter(I64, "%n"), Type.of(dtype)
    with writer.loop(thread_index(writer), count, thread_count(writer)) as loop:

        def address(base: Value, number: int) -> Value:
            element = writer.binary("add", writer.binary("mul", count, number), loop.index)
            return writer.advance(base, element, dtype.itemsize)

        def store(number: int, value: Value) -> None:
            is_boolean = value.type.element == "i1"
            writer.store(address(out, number), writer.cast("uitofp", value, real) if is_boolean else value)

        inputs = {n: writer.load(real, address(columns, n)) for n in writer.each_in_parts(program.inputs)}
        point_body(writer, program, dtype).emit_level(inputs.__getitem__, store)
    return writer


def copy_kernel(rank: int, itemsize: int) -> FunctionWriter:
    """Write a kernel that copies between strided arrays, one element per thread.

    Its parameters are the number of elements, both addresses, and for each axis from the last, the
    extent and both strides. The destination comes before the source.
    """
    names = [f"%word{number}" for number in range(3 + 3 * rank)]
    writer = FunctionWriter(f"ptx_kernel void @{COPY_ENTRY}({', '.join(f'i64 {name}' for name in names)})")
    count, *arguments = (writer.parameter(I64, name) for name in names)
    index = thread_index(writer)
    with writer.only_if(writer.less(index, count)):
        addresses = [writer.cast("inttoptr", address, GLOBAL) for address in arguments[:2]]
        for start in range(2, len(arguments), 3):
            extent, *strides = arguments[start : start + 3]
            coordinate = index if start + 3 == len(arguments) else writer.binary("urem", index, extent)
            index = writer.binary("udiv", index, extent)
            addresses = list(map(writer.advance, addresses, [coordinate] * 2, strides))
        writer.store(addresses[0], writer.load(Type(f"i{8 * itemsize}"), addresses[1]))
    return writer


def thread_index(writer: FunctionWriter, points_per_thread: int = 1, block: Value | None = None) -> Value:
    """Return the grid-wide index of the thread's first point. `block` stands in for its block's number."""
    block_points = writer.binary("mul", special_register(writer, "ntid"), points_per_thread)
    block_start = writer.binary("mul", block or special_register(writer, "ctaid"), block_points)
    return writer.binary("add", block_start, special_register(writer, "tid"))


def thread_count(writer: FunctionWriter) -> Value:
    return writer.binary("mul", special_register(writer, "nctaid"), special_register(writer, "ntid"))


def special_register(writer: FunctionWriter, name: str) -> Value:
    """Read `%name.x`, such as `%tid.x`, widened to 64 bits: a grid can have more than 2**32 threads."""
    return writer.cast("zext", writer.call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.x", []), I64)
