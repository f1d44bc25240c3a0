"""The rows of each class, cheapest first, in an order that no processor's races can change."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import keys
from .kernels import costing
from .kernels.sets import Counter
from .processors import U32, U64, Buffer
from .snapshot import Image

T = TypeVar("T")


class Row(NamedTuple):
    head: Any
    args: tuple[int, ...]  # classes


class Choices:
    """Following each class's first row ends at leaves. The numbers of classes differ from run to run.

    The rows of the `free` classes cost only what their children do.
    """

    def __init__(
        self, image: Image, alphabet: keys.Alphabet, price: Callable[[Any], int], free: Iterable[int]
    ) -> None:
        self.image = image
        self._meanings = alphabet.meanings
        processor, download = image.processor, image.processor.download
        prices, is_free = np.zeros(alphabet.symbol_count, U64), np.zeros(image.classes + 1, U32)
        prices[list(self._meanings)] = [price(head) for head, _ in self._meanings.values()]
        is_free[list(free)] = 1
        costs, marks = (processor.upload(_unknown(image.classes)) for _ in range(2))
        ranks = processor.zeros(2 * image.rows, U64)
        priced = image.row_keys, image.owners, processor.upload(prices), processor.upload(is_free), costs

        def changes(kernel: Callable[..., None], *arguments: Buffer | int) -> bool:
            processor.launch(kernel, image.rows, *arguments, counters := processor.zeros(Counter.COUNT, U64))
            return bool(download(counters)[Counter.CHANGED])

        while changes(costing.relax, *priced):
            pass
        height = 1
        while changes(costing.mark, height, *priced, marks, ranks):
            height += 1
        self._keys, self._ranks = download(image.row_keys), download(ranks).reshape(-1, 2)
        self._spans, self._marks = download(image.spans).reshape(-1, 2), download(marks)
        self._handles = download(image.handles)
        self._rows: dict[int, list[Row]] = {}

    def class_of(self, handle: int) -> int:
        return int(self._handles[handle])

    def rows(self, owner: int) -> list[Row]:
        if owner not in self._rows:
            start, stop = self._spans[owner].tolist()
            ranked = sorted(
                zip(self._ranks[start:stop].tolist(), self._keys[start:stop].tolist(), strict=True)
            )
            self._rows[owner] = [self._row(key) for _, key in ranked]
        return self._rows[owner]

    def built(self, roots: Iterable[int], make: Callable[[Any, list[T]], T]) -> list[T]:
        """The trees of the first rows. `make` gets a head and its finished operands."""
        roots, done = list(roots), dict[int, T]()
        pending = roots[::-1]
        while pending:
            if (owner := pending.pop()) in done:
                continue
            row = self.rows(owner)[0]
            if missing := [arg for arg in row.args if arg not in done]:
                pending += [owner, *reversed(missing)]
            else:
                done[owner] = make(row.head, [done[arg] for arg in row.args])
        return [done[root] for root in roots]

    def _row(self, key: int) -> Row:
        symbol, args = keys.unpacked(key)
        head, arity = self._meanings[symbol]
        if keys.commutes(key) and self._marks[args[1]] < self._marks[args[0]]:
            args = args[::-1]
        while len(args) < arity:  # the last is a chain of pairs
            args = args[:-1] + keys.unpacked(int(self._keys[self._spans[args[-1], 0]]))[1]
        return Row(head, args)


def _unknown(classes: int) -> Any:
    values = np.full(classes + 1, 2**64 - 1, U64)
    values[0] = 0
    return values
