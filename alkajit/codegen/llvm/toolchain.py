"""The way into LLVM. llvmlite locks single calls, not sequences of them, so compiling takes a lock."""

import functools
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from alkajit.errors import AlkajitError, CompileError, OutOfMemoryError
from alkajit.support import fenv, lazy

REPORT_BUG = "This is a fault in alkajit: please report it with the expression and `alkajit doctor`."
# Bounds on LLVM's memory, at about twice what was measured. It holds the whole module, and works on one
# function at a time.
_LEAST_BYTES = 16 * 2**20
_BYTES_PER_CHARACTER = 16
_BYTES_PER_LINE, _MOST_LINES_PER_FUNCTION = 6 * 2**10, 40_000
_BYTES_PER_INLINED_CALL = 512 * 2**10
# glibc needs so much to give another thread a heap. Without one, each small allocation takes a page.
_THREAD_HEAP_BYTES = 128 * 2**20

lazy.locks_held_by_forks.append(llvm.ffi.lib._lock)  # finalisers take it without ours


@contextmanager
def compiling() -> Iterator[None]:
    """Hold the lock, keep subnormal numbers, and report LLVM's failures as ours."""
    with lazy.lock, fenv.kept():
        require_memory()
        _initialize()
        try:
            yield
        except AlkajitError:
            raise
        except RuntimeError as error:
            raise CompileError(f"LLVM failed: {error}", REPORT_BUG) from error


def require_memory(further_bytes: int = 0) -> None:
    """Raise unless LLVM has room to work, since it ends the process where an allocation fails."""
    is_main = threading.current_thread() is threading.main_thread()
    nbytes = _LEAST_BYTES + further_bytes + (0 if is_main else _THREAD_HEAP_BYTES)
    try:
        mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY).close()  # private, as the heap is; no page is touched
    except (MemoryError, OSError):
        raise OutOfMemoryError(
            f"the host is out of memory: compiling needs up to {nbytes / 2**20:,.0f} MiB",
            "Drop arrays that you no longer need, or raise the process's limit (`ulimit -v`).",
        ) from None


@contextmanager
def parsed(
    text: str, machine: llvm.TargetMachine, inlined_calls: int = 0
) -> Iterator[tuple[llvm.ModuleRef, llvm.ContextRef]]:
    """A verified module in a context of its own, since a context never frees its constants.

    Both are closed here: the garbage collector could take the context first, and LLVM would crash.
    """
    require_memory(
        _BYTES_PER_CHARACTER * len(text)
        + _BYTES_PER_LINE * min(text.count("\n"), _MOST_LINES_PER_FUNCTION)
        + _BYTES_PER_INLINED_CALL * inlined_calls
    )
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        yield module, context


def run_optimizer(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    with _pass_builder(machine) as builder:
        _run(builder.getModulePassManager(), module, builder)


def inline(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The functions that are marked `alwaysinline`."""
    with _pass_builder(machine) as builder:
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        _run(passes, module, builder)


def prune(module: llvm.ModuleRef) -> None:
    """Drop the internal functions and data that nothing refers to."""
    with _pass_builder(llvm.Target.from_triple(module.triple).create_target_machine()) as builder:
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        _run(passes, module, builder)


def _pass_builder(machine: llvm.TargetMachine) -> llvm.PassBuilder:
    return llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))


def _run(passes: llvm.ModulePassManager, module: llvm.ModuleRef, builder: llvm.PassBuilder) -> None:
    try:
        passes.run(module, builder)
    finally:
        # llvmlite 0.50's close() frees nothing, as a base class hides this method: 130 kB a kernel.
        llvm.newpassmanagers.NewPassManager._dispose(passes)
        passes.detach()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Otherwise libdevice takes approximate square roots inside hypotf and others. Only this
    # process-wide option reaches it, and it affects no target but NVPTX.
    llvm.set_option("alkajit", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1")
