"""Compiles a GPU kernel's LLVM text to self-contained PTX.

LLVM ends the process on what NVPTX cannot lower, and only warns of an unknown architecture,
so both are checked before it sees them.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from alkajit.codegen.llvm import toolchain
from alkajit.codegen.llvm.marks import HELPER_PREFIX, PART_PREFIX
from alkajit.codegen.llvm.parts import KernelWriter
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.errors import ArgumentValueError, CompileError
from . import calls, joining, libdevice, ptxas
from .emission import Emission, Part, Source

CAPABILITIES = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
ARCHITECTURES = {f"sm_{capability}": capability for capability in CAPABILITIES}
# In bytes. CUDA 12.1 allows 32,764, but ptxas 13.0 miscompiles indexed loads past 32 KiB of the constant
# bank, where up to 7 KiB come before the parameter.
SMALL_PARAMETER, MAX_PARAMETER = 4096, 24576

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
_REGISTER_LIMIT = re.compile(r'"nvvm.maxnreg"="\d+"')
_INLINED = f"{libdevice.PREFIX}|{HELPER_PREFIX}"  # matches the start of an inlined function's name
# Of wide constants in the constant bank. More would thrash its cache, which is slower than immediates.
_CONSTANTS, _CONSTANTS_OF_MODULE = 128, 32  # for a whole kernel or its helpers, and for each module of parts
_MODULES_WITH_CONSTANTS = 112  # they share the bank, and stay within its first 32 KiB


class Compiled(NamedTuple):
    """A kernel compiled to PTX."""

    parts: tuple[Part, ...]  # one for each module
    thread_shared_bytes: int = 0  # of dynamic shared memory, for each thread

    @property
    def ptx(self) -> str:
        """The whole kernel as one self-contained text."""
        return joining.join([part.ptx for part in self.parts])

    @property
    def llvm_ir(self) -> str:
        """The modules, optimised, one after another. It is empty unless it was asked for."""
        return "".join(part.llvm_ir for part in self.parts)

    @property
    def has_parts(self) -> bool:
        return len(self.parts) > 1


def read_architecture(name: object) -> int:
    """Parse an architecture's name into its compute capability: "sm_90" gives 90."""
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ArgumentValueError(f"unknown architecture {name!r}", f"Use one of {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]


def nearest_capability(capability: int) -> int:
    """Return the newest supported compute capability that is at most `capability`. Its PTX runs there."""
    return max(known for known in CAPABILITIES if known <= capability)


def _features(kernel: FunctionWriter, capability: int) -> str:
    """Return the LLVM feature string that raises the PTX version, if the kernel's parameter needs that."""
    if not (buffer := _BUFFER_WORDS.search(kernel.opening[0])):
        return ""
    if 8 * int(buffer[1]) > SMALL_PARAMETER:  # LLVM defaults to the architecture's oldest version
        return "+ptx81" if capability < 100 else ""
    # Before PTX 7.7 a parameter has no address, so each thread of a kernel in parts would copy the buffer.
    return "+ptx78" if capability < 89 else ""


def sources(kernel: FunctionWriter, capability: int) -> Iterator[Source]:
    """Check a kernel, and give its LLVM modules."""
    for name in kernel.declarations:
        if name not in libdevice.FUNCTIONS | _COLLECTIVE and not _SAFE_INTRINSICS.fullmatch(name):
            raise CompileError(f"NVPTX cannot lower a call to {name}", toolchain.REPORT_BUG)
    features = _features(kernel, capability)
    for text in kernel.modules():
        yield Source(text, features, len(re.findall(f"@({_INLINED})", text)))


def _max_constants(source: Source, number: int) -> int:
    if f"@{PART_PREFIX}" not in source.text:
        return _CONSTANTS
    return _CONSTANTS_OF_MODULE if number < _MODULES_WITH_CONSTANTS else 0


def _in_turn(jobs: Iterable[Emission]) -> list[Part]:
    return [job() for job in jobs]


def compile_ptx(
    kernel: FunctionWriter,
    capability: int,
    *,
    keep_llvm_ir: bool = False,
    run: Callable[[Iterable[Emission]], list[Part]] = _in_turn,
    assembler: ptxas.Assembler | None = None,
    driver_version: int = calls.OWN_CONVENTION_VERSION,
) -> Compiled:
    """Compile a kernel's modules with `run`. If they are several, each job also runs any `assembler`."""
    assert capability in CAPABILITIES
    if isinstance(kernel, KernelWriter) and kernel.has_parts:
        kernel.opening[0] = _REGISTER_LIMIT.sub("", kernel.opening[0])  # a part may need more
        version = min(driver_version, ptxas.cuda_version(assembler)) if assembler else driver_version
        if not calls.have_own_convention(version, capability):  # the scratch buffer takes half the copies
            kernel.limits = dataclasses.replace(kernel.limits, passed_bytes=0)
    modules = sources(kernel, capability)
    first = list(itertools.islice(modules, 2))
    jobs = (
        Emission(
            source,
            capability,
            libdevice.bitcode() if f"@{libdevice.PREFIX}" in source.text else b"",
            _max_constants(source, number),
            keep_llvm_ir,
            assembler if len(first) > 1 else None,
        )
        for number, source in enumerate(itertools.chain(first, modules))
    )
    return Compiled(tuple(run(jobs)), kernel.thread_shared_bytes)
