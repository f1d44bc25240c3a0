"""Compiles one LLVM module to PTX. Worker processes run this, so it imports neither NumPy nor the IR."""

from typing import NamedTuple

import llvmlite.binding as llvm

from alkajit.codegen.llvm import marks, toolchain
from alkajit.errors import CompileError, NoTargetError
from alkajit.support.headroom import release_free_memory
from . import constant_bank, ptxas

LIBDEVICE_PREFIX = "__nv_"
_TRIPLE = "nvptx64-nvidia-cuda"
_SECONDS_PER_CHARACTER = 1e-6  # in LLVM, and as much again in ptxas
# How the names of intrinsics start, and those of the functions in a kernel's other modules.
_DEFINED_ELSEWHERE = "llvm.", marks.PART_PREFIX, marks.HELPER_PREFIX


class Source(NamedTuple):
    """One of a kernel's LLVM modules."""

    text: str
    features: str = ""
    inlined_calls: int = 0  # for the estimate of LLVM's memory


class Part(NamedTuple):
    """One of a kernel's modules, compiled."""

    ptx: str
    llvm_ir: str = ""  # linked and optimised; empty unless asked for
    cubin: bytes | None = None  # relocatable, if asked for and if ptxas made one


class Emission(NamedTuple):
    """The job of compiling a module to a `Part`."""

    source: Source
    capability: int
    libdevice: bytes  # its bitcode, if the module calls it
    max_constants: int  # that it may put in the constant bank
    keeps_llvm_ir: bool
    assembler: ptxas.Assembler | None

    @property
    def seconds(self) -> float:
        return _SECONDS_PER_CHARACTER * len(self.source.text) * (2 if self.assembler else 1)

    def __call__(self) -> Part:
        text, features, inlined_calls = self.source
        with toolchain.compiling():
            machine = find_target().create_target_machine(
                f"sm_{self.capability}", features, codemodel="default"
            )
            with toolchain.parsed(text, machine, inlined_calls) as (module, context):
                if self.libdevice:
                    _link_libdevice(module, context, self.libdevice)
                toolchain.run_optimizer(module, machine)
                for function in module.functions:
                    if function.is_declaration and not function.name.startswith(_DEFINED_ELSEWHERE):
                        raise CompileError(f"{function.name} is left undefined", toolchain.REPORT_BUG)
                llvm_ir = str(module) if self.keeps_llvm_ir else ""
                ptx = machine.emit_assembly(module)
        ptx = constant_bank.move_constants(ptx, self.max_constants)
        if not self.assembler:
            return Part(ptx, llvm_ir)
        release_free_memory()  # LLVM's, which would lie idle beside ptxas's
        return Part(ptx, llvm_ir, self.assembler.part(ptx))


def find_target() -> llvm.Target:
    with toolchain.compiling():
        try:
            return llvm.Target.from_triple(_TRIPLE)
        except RuntimeError:
            raise NoTargetError(
                "this llvmlite was built without the NVPTX target",
                "Install llvmlite's own wheel: `pip install --force-reinstall --only-binary :all: llvmlite`.",
            ) from None


def _link_libdevice(module: llvm.ModuleRef, context: llvm.ContextRef, bitcode: bytes) -> None:
    """Link in the functions that the module calls, as internal ones."""
    with llvm.parse_bitcode(bitcode, context) as library:
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
    for function in module.functions:
        if function.name.startswith(LIBDEVICE_PREFIX) and not function.is_declaration:
            function.linkage = "internal"
