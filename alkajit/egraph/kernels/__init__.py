"""The e-graph's kernels. Each is written once, as the body for one index, and runs on both targets.

They form one LLVM function, so they compile together. Its argument buffer holds the kernel's number, the
range of indices, and a word for each further parameter of the body.
"""

from collections.abc import Callable

from alkajit.codegen.gpu import kernels
from alkajit.codegen.llvm.script import Script, Word, Words
from alkajit.codegen.llvm.values import I64, POINTER
from . import costing, matching, rebuilding

Kernel = Callable[..., None]

ENTRY = "alkajit_egraph"
KERNELS: tuple[Kernel, ...] = (
    *(rebuilding.union_pairs, rebuilding.merge, rebuilding.count_sizes, rebuilding.renumber),
    *(rebuilding.compact, rebuilding.remap_facts, rebuilding.remap_handles),
    *(matching.match, matching.collect, costing.relax, costing.break_ties),
)
LEADING_WORDS = 3  # the kernel's number, and the range of indices
WORDS = LEADING_WORDS + max(kernel.__code__.co_argcount - 1 for kernel in KERNELS)


def write_kernels(is_for_gpu: bool) -> Script:
    """Emit the LLVM function that dispatches to every kernel, for the CPU or a GPU."""
    if is_for_gpu:
        names = [f"%word{number}" for number in range(WORDS)]
        script = Script(f"ptx_kernel void @{ENTRY}({', '.join(f'i64 {name}' for name in names)})", True)
        which, start, stop, *words = (Word(script, script.parameter(I64, name)) for name in names)
        start += Word(script, kernels.thread_index(script))
        step = Word(script, kernels.thread_count(script))
    else:  # the signature of every CPU kernel. It runs on one thread, so it takes the buffer's whole range.
        script = Script(f"void @{ENTRY}(ptr %buffer, i64, i64)", False)
        buffer, step = Words(script, script.parameter(POINTER, "%buffer")), script.word(1)
        which, start, stop, *words = (buffer[number] for number in range(WORDS))
    for number, kernel in enumerate(KERNELS):
        with script.if_then(which.equals(number)):
            types = list(kernel.__annotations__.values())[1:-1]  # without the index and the result
            arguments = [
                word if type is Word else type(script, script.pointer(word))
                for type, word in zip(types, words, strict=False)
            ]
            with script.for_range(start, stop, step) as index:
                kernel(index, *arguments)
    return script
