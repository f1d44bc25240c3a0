"""The e-graph's kernels. Each is written once, as the body for one index, and runs on both targets.

They form one LLVM function, so they compile together. Its parameters are the kernel's number, the range of
indices, and a word for each further parameter of the body.
"""

from collections.abc import Callable

from alkajit.codegen.gpu import kernels
from alkajit.codegen.llvm.script import Script, Word
from alkajit.codegen.llvm.writer import I64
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
    names = [f"%word{number}" for number in range(WORDS)]
    header = f"void @{ENTRY}({', '.join(f'i64 {name}' for name in names)})"
    script = Script(f"ptx_kernel {header}" if is_for_gpu else header, is_for_gpu)
    which, start, stop, *words = (Word(script, script.parameter(I64, name)) for name in names)
    step = script.word(1)
    if is_for_gpu:
        start += Word(script, kernels.thread_index(script))
        step = Word(script, kernels.thread_count(script))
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
