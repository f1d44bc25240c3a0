"""From a GPU kernel's LLVM text to self-contained PTX.

LLVM ends the process on what NVPTX cannot lower, and only warns of an unknown architecture,
so both are checked before it sees them.
"""

import re
from typing import NamedTuple

import llvmlite.binding as llvm

from alkajit.codegen.llvm import outlining, toolchain
from alkajit.codegen.llvm.writer import OWN, FunctionWriter
from alkajit.errors import ArgumentValueError, CompileError, NoTargetError
from . import constant_bank, libdevice

CAPABILITIES = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
ARCHITECTURES = {f"sm_{capability}": capability for capability in CAPABILITIES}
SMALL_PARAMETER, LARGEST_PARAMETER = 4096, 32764  # bytes. CUDA 12.1 brought the second.

_TRIPLE = "nvptx64-nvidia-cuda"
SHUFFLE, BARRIER = "llvm.nvvm.shfl.sync.bfly.i32", "llvm.nvvm.barrier0"
LOOSE_BARRIER = "llvm.nvvm.barrier.cta.sync.all"  # for the threads that have not ended, diverged or not
_COLLECTIVE = {SHUFFLE, BARRIER, LOOSE_BARRIER}
_SAFE_INTRINSICS = re.compile(
    r"llvm\.(fabs|fma|fmuladd|sqrt|floor|ceil|minimum|maximum)\.f(32|64)"
    r"|llvm\.s(min|max)\.i(32|64)|llvm\.nvvm\.read\.ptx\.sreg\.\w+\.x"
)
_FRAME_WORDS = re.compile(r"byval\(\[(\d+) x i64\]\)")
_LONGEST_WHOLE_KERNEL = 40_000  # lines: about half a minute of compiling. Parts run several times slower.
# Each of these becomes many instructions, so a kernel in parts calls one copy. That copy is not
# internal, for LLVM would then search all its uses at each call.
_EXPANDED = re.compile(rf"call [^@\n]+ @({libdevice.PREFIX}|{OWN}|llvm\.sqrt).*|fdiv (\w+) (\S+), (\S+)")
_OWN_DEFINITION = re.compile(r"define internal (.*) alwaysinline")
_MOST_INLINED_CALLS = 128  # of our own functions: ptxas takes most of a minute for 700
_LINES_PER_EXPANSION, _LINES_PER_LOAD = 30, 4  # that take as long to compile
_SHARED = """
define linkonce_odr {0} @divide_{0}({0} %a, {0} %b) noinline nounwind {{
%result = fdiv {0} %a, %b
ret {0} %result
}}
define linkonce_odr {0} @root_{1}({0} %a) noinline nounwind {{
%result = call {0} @llvm.sqrt.{1}({0} %a)
ret {0} %result
}}
"""


class Compiled(NamedTuple):
    ptx: str
    llvm_ir: str  # linked and optimised; empty unless asked for
    in_parts: bool  # its functions assemble far sooner one by one than as a whole program


def read_architecture(name: object) -> int:
    """The compute capability, as in 90 for "sm_90"."""
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ArgumentValueError(f"unknown architecture {name!r}", f"Use one of {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]


def nearest_capability(capability: int) -> int:
    """The newest that a device can run: the driver compiles PTX for any later device."""
    return max(known for known in CAPABILITIES if known <= capability)


def find_target() -> llvm.Target:
    with toolchain.compiling():
        try:
            return llvm.Target.from_triple(_TRIPLE)
        except RuntimeError:
            raise NoTargetError(
                "this llvmlite was built without the NVPTX target",
                "Install llvmlite's own wheel: `pip install --force-reinstall --only-binary :all: llvmlite`.",
            ) from None


def _is_long(kernel: FunctionWriter) -> bool:
    expanded = sum(1 for line in kernel.lines if _EXPANDED.search(line))
    loads = sum(" = load " in line for line in kernel.lines)
    return (
        len(kernel.lines) + _LINES_PER_EXPANSION * expanded + _LINES_PER_LOAD * loads > _LONGEST_WHOLE_KERNEL
    )


def _whole(kernel: FunctionWriter) -> str:
    text = kernel.module_text()
    if text.count(f"@{OWN}") <= _MOST_INLINED_CALLS:
        return text
    return _OWN_DEFINITION.sub(r"define internal \1 noinline", text)


def _in_parts(kernel: FunctionWriter) -> str:
    def call_shared(match: re.Match[str]) -> str:
        if match[1]:
            return match[0].replace("@llvm.sqrt.", "@root_") + " noinline"
        return f"call {match[2]} @divide_{match[2]}({match[2]} {match[3]}, {match[2]} {match[4]})"

    shared = _SHARED.format("double", "f64") + _SHARED.format("float", "f32")
    # A whole block must reach one barrier, so LLVM may not copy the call of its part into two branches.
    is_convergent = not _COLLECTIVE.isdisjoint(kernel.declarations)
    # Threads that skip a loose barrier must end. At a part's return, they may wait for those at the barrier.
    parts = outlining.in_parts(kernel, is_convergent, only_in_blocks=LOOSE_BARRIER in kernel.declarations)
    text = _OWN_DEFINITION.sub(r"define linkonce_odr \1 noinline", parts)
    return _EXPANDED.sub(call_shared, text) + shared


def _features(kernel: FunctionWriter, capability: int) -> str:
    """LLVM writes the oldest PTX that has the architecture, which may be too old for a frame."""
    if not (frame := _FRAME_WORDS.search(kernel.opening[0])):
        return ""
    if 8 * int(frame[1]) > SMALL_PARAMETER:
        return "+ptx81" if capability < 100 else ""
    # Before 7.7 a parameter has no address, and each thread of a kernel in parts would copy the frame.
    return "+ptx78" if capability < 89 else ""


def compile_ptx(kernel: FunctionWriter, capability: int, *, keep_llvm_ir: bool = False) -> Compiled:
    for name in kernel.declarations:
        if name not in libdevice.FUNCTIONS | _COLLECTIVE and not _SAFE_INTRINSICS.fullmatch(name):
            raise CompileError(f"NVPTX cannot lower a call to {name}", toolchain.REPORT_BUG)
    assert capability in CAPABILITIES
    in_parts = _is_long(kernel)
    text = _in_parts(kernel) if in_parts else _whole(kernel)
    inlined_calls = 0 if in_parts else text.count(f"@{libdevice.PREFIX}") + text.count(f"@{OWN}")
    with toolchain.compiling():
        machine = find_target().create_target_machine(
            f"sm_{capability}", _features(kernel, capability), codemodel="default"
        )
        with toolchain.parsed(text, machine, inlined_calls) as (module, context):
            libdevice.link(module, context, internal=not in_parts)
            toolchain.run_optimizer(module, machine)
            for function in module.functions:
                if function.is_declaration and not function.name.startswith("llvm."):
                    raise CompileError(f"{function.name} is left undefined", toolchain.REPORT_BUG)
            llvm_ir = str(module) if keep_llvm_ir else ""
            return Compiled(constant_bank.move_constants(machine.emit_assembly(module)), llvm_ir, in_parts)
