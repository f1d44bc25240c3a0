"""The host CPU: its features, its target hooks, its math libraries, and compilation to machine code."""

import ctypes
import functools
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from alkajit.codegen.llvm import toolchain
from alkajit.codegen.llvm.marks import HELPER_PREFIX
from alkajit.codegen.llvm.operators import FORMATS, Lowering
from alkajit.codegen.llvm.values import POINTER, Type, Value
from alkajit.codegen.llvm.writer import NO_UNROLLING, FunctionWriter
from alkajit.codegen.math import elementary
from alkajit.codegen.math.scaling import unit_scale
from alkajit.codegen.target_hooks import TargetHooks
from alkajit.errors import CompileError
from alkajit.ir import Op
from . import avx512
from .registers import by_register

# By feature, widest first: the bytes in a vector register, and the letter in libmvec's names.
_X86_LEVELS = {"avx512f": (64, "e"), "avx2": (32, "d"), "sse2": (16, "b")}
_WINDOWS_NAMES = {"hypotf": "_hypotf"}  # its headers define the standard name inline
_HELPER_CALL = re.compile(rf"call [^@\n]+ @({HELPER_PREFIX}\w+)\((?!.* noinline)")
_BRANCHLESS_HELPER = re.compile(r"define internal [^@\n]+ @(\w+).*\n(?:(?!br ).*\n)*?ret ")
_DEFINITION = re.compile(r"(define .*) \{\n")
_MAX_INLINED_CALLS = 24  # a call spills every vector register, but each copy of a function is compiled anew
_MAX_INLINED_WITH_BRANCHES = 3  # such copies compile slowly, and outside loops they run no faster

_NOT_IN_LIBM: dict[Op, Lowering] = {Op.RSQRT: elementary.rsqrt, Op.UNIT_SCALE: unit_scale}
_FMA_LOWERINGS: dict[Op, Lowering] = {
    Op.EXP: elementary.exp,
    Op.LOG: elementary.log,
    Op.SIN: elementary.sincos,
    Op.COS: elementary.sincos,
}


class Host(NamedTuple):
    """The CPU model and features for which code is generated."""

    cpu: str
    features: str
    vector_bytes: int
    libmvec_letter: str  # empty where there is no libmvec
    fuses: bool  # whether it has fused multiply-add

    @property
    def registers(self) -> int:
        """The number of vector registers: 16 on x86 without AVX-512, and otherwise 32."""
        return 16 if "+sse2" in self.features and self.vector_bytes < avx512.REGISTER_BYTES else 32

    def hooks(self, lanes: int) -> TargetHooks:
        lowerings = _NOT_IN_LIBM | _FMA_LOWERINGS if self.fuses else _NOT_IN_LIBM
        if self.vector_bytes == avx512.REGISTER_BYTES:
            lowerings = lowerings | {Op.RSQRT: avx512.rsqrt} | (avx512.FOR_VECTORS if lanes else {})
        return TargetHooks(lanes, POINTER, self._call_library, dict.fromkeys(FORMATS, lowerings), {})

    def _call_library(self, writer: FunctionWriter, name: str, operands: Sequence[Value]) -> Value:
        """Emit a math call: to libmvec for each vector register if possible, else to libm for each lane."""
        type = operands[0].type
        if not type.lanes:
            return writer.call(type, name, operands)
        width = self.vector_bytes // (8 if type.element == "double" else 4)
        vector_name = f"_ZGV{self.libmvec_letter}N{width}{'v' * len(operands)}_{name}"
        if self.libmvec_letter and hasattr(_libmvec(), vector_name):
            call = functools.partial(writer.call, Type(type.element, width), vector_name)
            return by_register(writer, call, operands, width)
        return _call_by_lane(writer, name, operands)


@functools.cache
def detect_host() -> Host:
    with toolchain.compiling():
        cpu = llvm.get_host_cpu_name()
        is_arm64 = llvm.get_process_triple().startswith(("aarch64", "arm64"))
        try:
            features = llvm.get_host_cpu_features()
        except RuntimeError:  # on some systems LLVM knows only the processor's name
            return Host(cpu, "", 16, "", is_arm64)
    size, letter = next((level for name, level in _X86_LEVELS.items() if features.get(name)), (16, ""))
    has_fma = is_arm64 or features.get("fma", False)
    return Host(cpu, features.flatten(), size, letter if _libmvec() else "", has_fma)


def math_function(name: str) -> Any:
    """Look up a function of libm or libmvec in this process, as a ctypes function."""
    exported = _WINDOWS_NAMES.get(name, name) if sys.platform == "win32" else name
    function = getattr(_libmvec() if name.startswith("_ZGV") else _libm(), exported, None)
    if function is None:
        raise CompileError(f"the C math library has no {name}", 'Use dtype="float64", or a GPU.')
    return function


def object_job(text: str, host: Host) -> toolchain.HostObject:
    """Describe the compiling of LLVM text to an object file."""
    calls, branchless = _HELPER_CALL.findall(text), _BRANCHLESS_HELPER.findall(text)
    inlines = 0 < len(calls) <= _MAX_INLINED_CALLS and (
        NO_UNROLLING in text or sum(name not in branchless for name in calls) <= _MAX_INLINED_WITH_BRANCHES
    )
    # Without a frame pointer LLVM does not align the stack, and most spills then straddle two cache lines.
    text = _DEFINITION.sub(r'\1 "frame-pointer"="all" {\n', text)
    return toolchain.HostObject(text, host.cpu, host.features, inlines)


def _call_by_lane(writer: FunctionWriter, name: str, operands: Sequence[Value]) -> Value:
    type = operands[0].type
    lanes = ([writer.lane(operand, lane) for operand in operands] for lane in range(type.lanes))
    return writer.vector([writer.call(Type(type.element), name, arguments) for arguments in lanes])


@functools.cache
def _libmvec() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libmvec.so.1")
    except OSError:
        return None


@functools.cache
def _libm() -> ctypes.CDLL:
    # Python itself links the math library, wherever the platform keeps it.
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
