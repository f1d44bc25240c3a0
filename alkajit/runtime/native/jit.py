"""Host code, compiled or taken from the cache, and loaded into this process."""

import ctypes
import marshal
import platform
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import llvmlite.binding as llvm

from alkajit.codegen.cpu.host import Host, math_function, object_job
from alkajit.codegen.llvm import toolchain
from alkajit.runtime.cache import cached
from alkajit.runtime.cache.parts import compile_parts
from alkajit.support import locks
from alkajit.support.compile_status import compile_status
from alkajit.support.headroom import require_memory

_DECLARED = re.compile(r"declare [^@\n]*@(?!llvm\.)(\w+)")
_DEFINED = re.compile(r"define (?!internal)[^@\n]*@(\w+)")
# The C library's version decides which functions libmvec has.
_PLATFORM = llvm.get_process_triple(), platform.libc_ver()
_COPIES_WHILE_LINKING = 8  # of the code, with its relocations

_unused: list[tuple[llvm.ResourceTracker, llvm.LLJIT]] = []


class JitModule:
    """Object code linked into this process. It is unloaded with its last reference, or kept for ever."""

    def __init__(self, objects: Sequence[bytes], imports: Sequence[str], exports: Sequence[str]) -> None:
        linker = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            linker.add_object_img(code)
        for name in imports:
            function = getattr(ctypes.pythonapi, name) if name.startswith("Py") else math_function(name)
            linker.import_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
        for name in exports:
            linker.export_symbol(name)
        with toolchain.compiling():
            require_memory(_COPIES_WHILE_LINKING * sum(map(len, objects)))
            # ORC raises on an unresolved symbol, where MCJIT would crash at the call. Each library
            # has its own, because ORC never forgets one.
            jit = llvm.create_lljit_compiler(use_jit_link=toolchain.USES_JITLINK)
            tracker = linker.link(jit, "library")
        self.addresses: dict[str, int] = {name: tracker[name] for name in exports}
        self._handles = tracker, jit
        self._finalizer = weakref.finalize(self, _unload, tracker, jit)
        self._finalizer.atexit = False

    def keep_forever(self) -> None:
        self._finalizer.detach()
        for handle in self._handles:
            handle.detach()


def load_jit_module(
    key: tuple[object, ...],
    text: Callable[[], str | Iterable[str]],
    host: Host,
    *exports: str,
    place: object = None,
) -> JitModule:
    """Compile LLVM text for the CPU, or take it from the cache, and load it.

    `text` gives one module, or several to be linked. `key` must cover all that shapes them. The code may
    call the math library and Python's C interface.
    """

    @compile_status("generating code for the CPU")
    def build() -> tuple[JitModule, bytes]:
        declared: set[str] = set()
        defined: set[str] = set()

        def jobs() -> Iterator[toolchain.HostObject]:
            for module in [modules] if isinstance(modules := text(), str) else modules:
                declared.update(_DECLARED.findall(module))
                defined.update(_DEFINED.findall(module))
                yield object_job(module, host)

        code = compile_parts(jobs()), sorted(declared - defined)
        return JitModule(*code, exports), marshal.dumps(code)

    def load(data: bytes) -> JitModule:
        objects, imports = marshal.loads(data)
        return JitModule(objects, imports, exports)

    return cached((*key, host, *_PLATFORM), build, load, place)


def _unload(tracker: llvm.ResourceTracker, jit: llvm.LLJIT) -> None:
    """Unload this code, and any that was left before. A finaliser must not wait for a compile."""
    _unused.append((tracker, jit))
    if locks.LLVM.acquire(blocking=False):
        try:
            while _unused:
                tracker, jit = _unused.pop()
                tracker.close()  # first, since it points into the other
                jit.close()
        finally:
            locks.LLVM.release()
