"""Calls into LLVM, with its failures and its lack of memory turned into exceptions."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import llvmlite
import llvmlite.binding as llvm

from alkajit.errors import AlkajitError, CompileError
from alkajit.support import background, fenv, locks
from alkajit.support.headroom import require_memory

T_co = TypeVar("T_co", covariant=True)

REPORT_BUG = "This is a fault in alkajit: please report it with the expression and `alkajit doctor`."
# Bounds on LLVM's memory, at about twice what was measured. It holds the whole module, and works on one
# function at a time.
_BYTES_PER_CHARACTER = 16
_BYTES_PER_LINE, _MAX_LINES_PER_FUNCTION = 6 * 2**10, 40_000
_BYTES_PER_INLINED_CALL = 512 * 2**10
_SECONDS_PER_CHARACTER = 0.7e-6
# JITLink keeps an object's code and constants together, so the code may use short relative addresses.
# In the large code model, every use of a constant takes a further instruction of ten bytes.
USES_JITLINK = llvm.get_process_triple().startswith("x86_64") and sys.platform == "linux"
_CODE_MODEL = {"reloc": "pic", "codemodel": "small"} if USES_JITLINK else {}


class Job(Protocol[T_co]):
    """The compiling of one module. It can be pickled for a worker, and holds all that shapes its result."""

    @property
    def seconds(self) -> float:
        """A rough estimate of its duration."""

    def __call__(self) -> T_co: ...


class HostObject(NamedTuple):
    """The job of compiling a module to an object file. It runs no optimiser: kernels need none."""

    text: str
    cpu: str
    features: str
    inlines: bool

    @property
    def seconds(self) -> float:
        return _SECONDS_PER_CHARACTER * len(self.text)

    def __call__(self) -> bytes:
        with compiling():
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(self.cpu, self.features, jit=True, **_CODE_MODEL)
            with parsed(self.text, machine) as (module, _):
                if self.inlines:
                    inline(module, machine)
                return bytes(machine.emit_object(module))


def _private(path: str, fallback: object = None) -> Any:
    """Look up a private name of `llvmlite.binding`. Every use of one goes through here."""
    try:
        return operator.attrgetter(path)(llvm)
    except AttributeError:
        if fallback:
            return fallback
        problem = f"llvmlite {llvmlite.__version__} has no {path}, which alkajit needs"
        raise CompileError(problem, "Upgrade alkajit, or run `pip install 'llvmlite==0.50.*'`.") from None


locks.of_libraries.append(_private("ffi.lib._lock"))  # llvmlite's finalisers take it without our lock
# llvmlite 0.50's close() frees nothing, as a base class hides this method: 130 kB would leak per kernel.
_dispose_passes = _private("newpassmanagers.NewPassManager._dispose", fallback=llvm.ModulePassManager.close)


@contextmanager
def compiling() -> Iterator[None]:
    """Guard a use of LLVM: hold the lock, keep subnormal numbers, and raise its failures as CompileError."""
    with locks.LLVM, fenv.kept():
        background.stop_if_cancelled()
        require_memory()
        _initialize()
        try:
            yield
        except AlkajitError:
            raise
        except RuntimeError as error:
            raise CompileError(f"LLVM failed: {error}", REPORT_BUG) from error


@contextmanager
def parsed(
    text: str, machine: llvm.TargetMachine, inlined_calls: int = 0
) -> Iterator[tuple[llvm.ModuleRef, llvm.ContextRef]]:
    """Parse and verify a module, in a context of its own, since a context never frees its constants.

    Both are closed here: the garbage collector could take the context first, and LLVM would crash.
    """
    require_memory(
        _BYTES_PER_CHARACTER * len(text)
        + _BYTES_PER_LINE * min(text.count("\n"), _MAX_LINES_PER_FUNCTION)
        + _BYTES_PER_INLINED_CALL * inlined_calls
    )
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        yield module, context


def run_optimizer(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    _run(module, machine, None)


def inline(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Inline the functions that are marked `alwaysinline`."""
    _run(module, machine, llvm.ModulePassManager.add_always_inliner_pass)


def prune(module: llvm.ModuleRef) -> None:
    """Drop the internal functions and data that nothing refers to."""
    machine = llvm.Target.from_triple(module.triple).create_target_machine()
    _run(module, machine, llvm.ModulePassManager.add_global_dead_code_eliminate_pass)


def _run(module: llvm.ModuleRef, machine: llvm.TargetMachine, add_pass: Callable[[Any], None] | None) -> None:
    """Run the one pass that `add_pass` adds to a pass manager, or without it the -O2 pipeline."""
    with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)) as builder:
        passes = llvm.create_new_module_pass_manager() if add_pass else builder.getModulePassManager()
        try:
            if add_pass:
                add_pass(passes)
            passes.run(module, builder)
        finally:
            _dispose_passes(passes)
            passes.detach()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Otherwise libdevice takes approximate square roots inside hypotf and others. Only this
    # process-wide option reaches it, and it affects no target but NVPTX.
    llvm.set_option("alkajit", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1")
