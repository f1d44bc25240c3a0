"""One kernel on one layout: from a call's words to a frame, and on to the kernel."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..codegen.frame import ArrayType, FramePacker, Signature
from ..ir.routine import Result
from .layout import collapse, step_of
from .operands import View
from .target import Kernel

Words = Sequence[Any]


class Operand(NamedTuple):
    word: int
    adjust: Callable[[Any], float] | None  # gives an entry's address, or a part of a complex scalar
    view: View | None = None  # None for a scalar

    def read(self, words: Words) -> Any:
        return self.adjust(words[self.word]) if self.adjust else words[self.word]


class Launch(Protocol):
    def __call__(self, words: Words, stream: int, repeats: float = 1, /) -> None: ...


def bind_launch(
    kernel_for: Callable[[Signature], Kernel],
    operands: Sequence[Operand],
    results: tuple[Result, ...],
    first_result: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> Launch:
    """The results' addresses are the words from `first_result` on."""
    points = math.prod(shape)
    if not points or not any(result.entries for result in results):
        return lambda *_: None
    arrays = [operand.view for operand in operands if operand.view]
    layout = collapse(shape, arrays)
    steps = iter(map(step_of, arrays, layout.strides))
    types = tuple(
        view and ArrayType(view.dtype, next(steps), len(view.indexed_axes)) for *_, view in operands
    )
    signature = Signature(dtype, len(layout.extents), types, results)
    kernel = kernel_for(signature)
    pack = FramePacker(signature, *layout, [view.indexed_axes for view in arrays]).pack
    operands = [*operands, *(Operand(first_result + number, None) for number in range(len(results)))]

    def read_each(words: Words) -> Words:
        return [operand.read(words) for operand in operands]

    is_plain = len(operands) > 1 and not any(operand.adjust for operand in operands)
    read = operator.itemgetter(*(operand.word for operand in operands)) if is_plain else read_each

    def launch(words: Words, stream: int, repeats: float = 1) -> None:
        kernel(pack(read(words)), points, repeats, stream)

    return launch
