"""An e-graph over any heads. Terms and unions wait on the host until something needs the rebuilt graph."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from alkajit.errors import AlkajitError, ArgumentValueError
from alkajit.runtime.cuda import driver
from alkajit.runtime.cuda.device import is_open
from . import keys
from .bytecode import Rewrite, assemble
from .choices import Choices
from .kernels.matching import Entry
from .processors import U32, U64, Buffer, Processor, processor
from .snapshot import Changes, EndlessRule, Image, Stop, check_ids

# From so many rows a GPU is faster, and from so many it also repays the start of CUDA.
_ROWS_FOR_GPU, _ROWS_TO_START_GPU = 2**11, 2**15
_MOST_UNMERGED_PER_ROW = 16
_MOST_VISITS_PER_ROW = 32  # of the budget, by one rule in one iteration


class Engine:
    """Each term that was added has a handle, which counts from 0. `device` is a word, or a GPU's ordinal."""

    def __init__(self, device: str | int, is_commutative: Callable[[Any], bool]) -> None:
        self._may_move = device == "auto"
        ordinal = device if isinstance(device, int) else 0 if device == "cuda" else None
        self._image = Image.empty(processor(ordinal))
        self.alphabet = keys.Alphabet(is_commutative)
        self._handles: dict[tuple[int, ...], int] = {}  # by template and the children's handles
        self._new_rows: list[tuple[int, ...]] = []
        self._unions: list[tuple[int, int]] = []
        self._notes: dict[int, int] = {}

    @property
    def processor(self) -> Processor:
        return self._image.processor

    def add(self, head: Hashable, args: Sequence[int] = ()) -> int:
        return self.alphabet.spell(head, args, self._add_row)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An error takes back the terms that the block has added."""
        count = len(self._new_rows)
        try:
            yield
        except BaseException:
            for row in self._new_rows[count:]:
                del self._handles[row]
            del self._new_rows[count:]
            raise

    def union(self, first: int, second: int) -> None:
        self._unions.append((first, second))

    def note(self, handle: int, facts: int) -> None:
        """Facts are bits that a class keeps, and that guards ask for."""
        self._notes[handle] = self._notes.get(handle, 0) | facts

    def rebuilt(self, equal: Sequence[tuple[int, int]] = ()) -> Image:
        """`equal` has further unions: each of a handle, and a class of the last image."""
        if not (self._new_rows or self._unions or self._notes or equal):
            return self._image
        image, count = self._image, len(self._new_rows)
        new = np.arange(image.classes + 1, image.classes + 1 + count, dtype=U32)
        classes = np.concatenate([image.processor.download(image.handles), new])
        facts = np.concatenate([image.processor.download(image.facts), np.zeros(count, U32)])
        owner_of = classes.tolist()
        np.bitwise_or.at(facts, classes[list(self._notes)], np.array(list(self._notes.values()), U32))
        row_keys = [
            keys.packed(template, [owner_of[arg] for arg in args]) for template, *args in self._new_rows
        ]
        pairs = [(owner_of[a], owner_of[b]) for a, b in self._unions]
        pairs += [(owner_of[handle], owner) for handle, owner in equal]
        slots = np.stack([np.array(row_keys, U64), new], axis=1)
        self._image = image.extended(slots, np.array(pairs, U32), facts, classes)
        self._new_rows, self._unions, self._notes = [], [], {}
        return self._image

    def are_equal(self, first: int, second: int) -> bool:
        classes = self.processor.download(self.rebuilt().handles, max(first, second) + 1)
        return bool(classes[first] == classes[second])

    def run(self, rewrites: Sequence[Rewrite], iterations: int, rows: int) -> Stop:
        """All rules in each iteration. One that would leave more than `rows` is undone."""
        for image, entries, code in self._iterations(rewrites, iterations):
            try:
                changes = image.applied(entries, code, _MOST_UNMERGED_PER_ROW * rows)
            except EndlessRule as endless:
                name = [one.name for one in rewrites if one.right is not None][endless.number]
                raise ArgumentValueError(
                    f"the rule {name!r} matches one row in many millions of ways",
                    "The graph is as it was. Give the rule a smaller left side.",
                ) from None
            if isinstance(changes, Stop):
                return changes
            image = image.rebuilt(changes)
            if image.term_rows > rows:
                return Stop.ROWS
            self._image = image
        return Stop.ITERATIONS

    def run_rationed(
        self, rewrites: Sequence[Rewrite], iterations: int, rows: int, after_each: Callable[[], None]
    ) -> Stop:
        """The rules that might pass the budget sit an iteration out, those that would add most first.

        One that takes too long to match is dropped.
        """
        dropped = np.zeros(sum(one.right is not None for one in rewrites), bool)
        for image, entries, code in self._iterations(rewrites, iterations):
            upload, kept = image.processor.upload, np.flatnonzero(~dropped)
            listed = image.processor.download(entries).reshape(-1, Entry.COUNT)[kept]
            counts = image.survey(upload(listed), code, _MOST_VISITS_PER_ROW * rows)
            dropped[kept[counts < 0]] = True
            order = np.argsort(counts, kind="stable")[np.count_nonzero(counts <= 0) :]  # of those that add
            admitted = order[np.cumsum(counts[order]) <= rows - image.rows]
            if not admitted.size:
                return Stop.ROWS if order.size or dropped.any() else Stop.SATURATED
            changes = image.applied(upload(listed[admitted]), code, int(counts[admitted].sum()))
            assert isinstance(changes, Changes)  # the survey found some, and bounded them
            self._image = image.rebuilt(changes)
            after_each()
        return Stop.ITERATIONS

    def choices(self, price: Callable[[Any], int], free: Iterable[int] = ()) -> Choices:
        return Choices(self.rebuilt(), self.alphabet, price, free)

    def _add_row(self, template: int, args: Sequence[int]) -> int:
        row = template, *(sorted(args) if keys.commutes(template) else args)
        if row not in self._handles:
            check_ids(max(self._image.classes + len(self._new_rows) + 2, self.alphabet.symbol_count))
            self._handles[row] = len(self._handles)
            self._new_rows.append(row)
        return self._handles[row]

    def _iterations(self, rewrites: Sequence[Rewrite], count: int) -> Iterator[tuple[Image, Buffer, Buffer]]:
        """For each, the image with all facts deduced, and the bytecode of the rules that rewrite."""
        deducing = assemble([one for one in rewrites if one.right is None], self.alphabet)
        rewriting = assemble([one for one in rewrites if one.right is not None], self.alphabet)
        loaded = functools.cache(lambda processor: list(map(processor.upload, (*deducing, *rewriting))))
        for _ in range(count):
            image = self._placed()
            buffers = loaded(image.processor)
            image.deduce(*buffers[:2])
            yield image, buffers[2], buffers[3]

    def _placed(self) -> Image:
        """The rebuilt image, on a GPU if that now pays. Where it lies changes no result."""
        image = self.rebuilt()
        if self._may_move and image.rows >= (_ROWS_FOR_GPU if is_open(0) else _ROWS_TO_START_GPU):
            self._may_move = False
            if driver.device_count():
                with contextlib.suppress(AlkajitError):  # it is full, say, or being captured
                    self._image = image.on(processor(0))
        return self._image
