"""Compiles a GPU kernel's LLVM text to self-contained PTX.

LLVM ends the process on what NVPTX cannot lower, and only warns of an unknown architecture,
so both are checked before it sees them.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from alkajit.codegen.llvm import outlining, toolchain
from alkajit.codegen.llvm.writer import HELPER_PREFIX, FunctionWriter
from alkajit.errors import ArgumentValueError, CompileError
from . import joining, libdevice, ptxas
from .emission import Emission, Part, Source

CAPABILITIES = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
ARCHITECTURES = {f"sm_{capability}": capability for capability in CAPABILITIES}
SMALL_PARAMETER, MAX_PARAMETER = 4096, 32764  # bytes. CUDA 12.1 brought the second.

SHUFFLE, BARRIER = "llvm.nvvm.shfl.sync.bfly.i32", "llvm.nvvm.barrier0"
UNALIGNED_BARRIER = "llvm.nvvm.barrier.cta.sync.all"  # for all threads yet to exit, even diverged ones
SHUFFLE_FROM, WARP_BARRIER = "llvm.nvvm.shfl.sync.idx.i32", "llvm.nvvm.bar.warp.sync"
ACTIVE_MASK, VOTE = "llvm.nvvm.activemask", "llvm.nvvm.vote.any.sync"
_COLLECTIVE = {SHUFFLE, SHUFFLE_FROM, BARRIER, UNALIGNED_BARRIER, WARP_BARRIER, ACTIVE_MASK, VOTE}
_SAFE_INTRINSICS = re.compile(
    r"llvm\.(fabs|fma|fmuladd|sqrt|floor|ceil|minimum|maximum)\.f(32|64)"
    r"|llvm\.[su](min|max)\.i(32|64)|llvm\.(abs|ctlz)\.i64|llvm\.nvvm\.read\.ptx\.sreg\.\w+\.x"
)
_BUFFER_WORDS = re.compile(r"byval\(\[(\d+) x i64\]\)")
_OUTLINING_THRESHOLD = 40_000  # lines: half a minute of compiling. Outlined code is several times slower.
_INLINED = f"{libdevice.PREFIX}|{HELPER_PREFIX}"  # matches the start of an inlined function's name
# Each of these becomes many instructions, so an outlined kernel calls one copy. That copy is not
# internal, because LLVM would then search all its uses at each call.
_EXPANDED = re.compile(rf"call [^@\n]+ @({_INLINED}|llvm\.sqrt).*|fdiv (\w+) (\S+), (\S+)")
_HELPER_DEFINITION = re.compile(r"define internal (.*) alwaysinline")
_MAX_INLINED_CALLS = 128  # of helper functions: ptxas takes most of a minute for 700
_MODULES_WITH_CONSTANTS = 32  # a linked kernel's modules share the constant bank's 64 KiB
_LINES_PER_EXPANSION, _LINES_PER_LOAD = 30, 4  # the plain lines that take as long to compile
_DIVIDE_AND_ROOT = """
define {0} @shared_divide_{0}({0} %a, {0} %b) noinline nounwind {{
%result = fdiv {0} %a, %b
ret {0} %result
}}
define {0} @shared_root_{1}({0} %a) noinline nounwind {{
%result = call {0} @llvm.sqrt.{1}({0} %a)
ret {0} %result
}}
"""


class Compiled(NamedTuple):
    """A kernel compiled to PTX."""

    parts: tuple[Part, ...]  # one for each module

    @property
    def ptx(self) -> str:
        """The whole kernel as one self-contained text."""
        return joining.join([part.ptx for part in self.parts])

    @property
    def llvm_ir(self) -> str:
        """The modules, optimised, one after another. It is empty unless it was asked for."""
        return "".join(part.llvm_ir for part in self.parts)

    @property
    def is_outlined(self) -> bool:
        return len(self.parts) > 1


def read_architecture(name: object) -> int:
    """Parse an architecture's name into its compute capability: "sm_90" gives 90."""
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ArgumentValueError(f"unknown architecture {name!r}", f"Use one of {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]


def nearest_capability(capability: int) -> int:
    """Return the newest supported compute capability that is at most `capability`. Its PTX runs there."""
    return max(known for known in CAPABILITIES if known <= capability)


def _needs_outlining(kernel: FunctionWriter) -> bool:
    expanded = sum(1 for line in kernel.lines if _EXPANDED.search(line))
    loads = sum(" = load " in line for line in kernel.lines)
    weight = len(kernel.lines) + _LINES_PER_EXPANSION * expanded + _LINES_PER_LOAD * loads
    return weight > _OUTLINING_THRESHOLD


def _plain_text(kernel: FunctionWriter) -> str:
    text = kernel.module_text()
    if text.count(f"@{HELPER_PREFIX}") <= _MAX_INLINED_CALLS:
        return text
    return _HELPER_DEFINITION.sub(r"define internal \1 noinline", text)


def _shared_text(declares: bool = False) -> str:
    text = _DIVIDE_AND_ROOT.format("double", "f64") + _DIVIDE_AND_ROOT.format("float", "f32")
    return re.sub(r"(?s)define (.*?) \{.*?\}", r"declare \1", text) if declares else text


def _outlined_text(kernel: FunctionWriter) -> str:
    def call_shared(match: re.Match[str]) -> str:
        if match[1]:
            return match[0].replace("@llvm.sqrt.", "@shared_root_") + " noinline"
        return f"call {match[2]} @shared_divide_{match[2]}({match[2]} {match[3]}, {match[2]} {match[4]})"

    # A whole block must reach one barrier, so LLVM may not copy a call that holds one into two branches.
    is_convergent = not _COLLECTIVE.isdisjoint(kernel.declarations)
    # Threads that skip an unaligned barrier must exit. At a part's return, they may wait for the others.
    text = outlining.outline(kernel, is_convergent, only_in_blocks=UNALIGNED_BARRIER in kernel.declarations)
    text = _HELPER_DEFINITION.sub(r"define linkonce_odr \1 noinline", text)
    return _EXPANDED.sub(call_shared, text) + _shared_text(declares=True)


def _features(kernel: FunctionWriter, capability: int) -> str:
    """Return the LLVM feature string that raises the PTX version, if the kernel's parameter needs that."""
    if not (buffer := _BUFFER_WORDS.search(kernel.opening[0])):
        return ""
    if 8 * int(buffer[1]) > SMALL_PARAMETER:  # LLVM defaults to the architecture's oldest version
        return "+ptx81" if capability < 100 else ""
    # Before PTX 7.7 a parameter has no address, so each thread of an outlined kernel would copy the buffer.
    return "+ptx78" if capability < 89 else ""


def sources(kernel: FunctionWriter, capability: int) -> Iterator[Source]:
    """Check a kernel, and give its LLVM modules."""
    for name in kernel.declarations:
        if name not in libdevice.FUNCTIONS | _COLLECTIVE and not _SAFE_INTRINSICS.fullmatch(name):
            raise CompileError(f"NVPTX cannot lower a call to {name}", toolchain.REPORT_BUG)
    features = _features(kernel, capability)
    if _needs_outlining(kernel):
        yield Source(_outlined_text(kernel), features)
        yield Source(_shared_text(), features)
    else:
        text = _plain_text(kernel)
        yield Source(text, features, len(re.findall(f"@({_INLINED})", text)))


def _in_turn(jobs: Iterable[Emission]) -> list[Part]:
    return [job() for job in jobs]


def compile_ptx(
    kernel: FunctionWriter,
    capability: int,
    *,
    keep_llvm_ir: bool = False,
    run: Callable[[Iterable[Emission]], list[Part]] = _in_turn,
    assembler: ptxas.Assembler | None = None,
) -> Compiled:
    """Compile a kernel's modules with `run`. If they are several, each job also runs any `assembler`."""
    assert capability in CAPABILITIES
    modules = sources(kernel, capability)
    first = list(itertools.islice(modules, 2))
    jobs = (
        Emission(
            source,
            capability,
            libdevice.bitcode() if f"@{libdevice.PREFIX}" in source.text else b"",
            number < _MODULES_WITH_CONSTANTS,
            keep_llvm_ir,
            assembler if len(first) > 1 else None,
        )
        for number, source in enumerate(itertools.chain(first, modules))
    )
    return Compiled(tuple(run(jobs)))
