"""A packed e-graph on one processor. A step makes a new one, so that a failure loses nothing."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.errors import OutOfMemoryError
from . import keys
from .kernels import matching, rebuilding
from .kernels.matching import Entry, Tally
from .kernels.sets import SLOT_WORDS, Counter
from .processors import SMALLER_BUDGET, U32, U64, Buffer, Processor

MOST_IDS = keys.ID_MASK
_FEWEST_BITS = 6
_GROWTH_BITS, _LARGEST_FITTING_BITS = 2, keys.ID_BITS - 1
_NO_LIMIT = 2**62
_THREADS_TO_FILL = 2**18


class Stop(StrEnum):
    """Why a run ended. Each equals its name in lower case."""

    SATURATED = "saturated"
    ITERATIONS = "iterations"
    ROWS = "rows"


class EndlessRule(Exception):
    """A rule matches one row in too many ways."""

    def __init__(self, number: int) -> None:
        self.number = number


class Table(NamedTuple):
    slots: Buffer
    bits: int

    @property
    def capacity(self) -> int:
        return self.slots.size // SLOT_WORDS


class Changes(NamedTuple):
    """New rows, and the unions. The ids go on from the image's classes."""

    slots: Buffer
    rows: int
    parents: Buffer


class Image(NamedTuple):
    processor: Processor
    rows: int
    classes: int
    row_keys: Buffer  # those of a class lie together
    owners: Buffer  # the class of each row
    spans: Buffer  # by class, where its rows start and end
    facts: Buffer  # by class
    handles: Buffer  # the class of each term that was added
    slots: Buffer  # a hash table of the rows
    bits: int
    pairs: int = 0  # the rows that only hold further arguments. Each is a class of its own.

    @classmethod
    def empty(cls, processor: Processor, rows: int = 0, classes: int = 0, handles: int = 0) -> Image:
        """With room for so many."""
        table = _table(processor, rows)
        return cls(
            processor,
            rows,
            classes,
            row_keys=processor.zeros(rows, U64),
            owners=processor.zeros(rows, U32),
            spans=processor.zeros(2 * classes + 2, U32),
            facts=processor.zeros(classes + 1, U32),
            handles=processor.zeros(handles, U32),
            slots=table.slots,
            bits=table.bits,
        )

    @property
    def term_rows(self) -> int:
        """The rows that a user counts, which are all but the pairs."""
        return self.rows - self.pairs

    def on(self, processor: Processor) -> Image:
        moved: list[Any] = [
            processor.upload(self.processor.download(part)) if isinstance(part, Buffer) else part
            for part in self[1:]
        ]
        return Image(processor, *moved)

    def extended(
        self, slots: NDArray[Any], pairs: NDArray[Any], facts: NDArray[Any], handles: NDArray[Any]
    ) -> Image:
        """With new rows, each in a new class, and pairs of equal classes. The rest replace our own."""
        upload = self.processor.upload
        changes = self._changes(upload(slots))._replace(rows=len(slots))
        self.processor.launch(rebuilding.join, len(pairs), upload(pairs), changes.parents, self._counters())
        return self._replace(facts=upload(facts), handles=upload(handles)).rebuilt(changes)

    def deduce(self, entries: Buffer, code: Buffer) -> None:
        """Run rules that only note facts, to their fixed point."""
        while entries.size and self._dry_run(entries, code, _NO_LIMIT)[Counter.CHANGED]:
            pass

    def survey(self, entries: Buffer, code: Buffer, most_visits: int) -> NDArray[Any]:
        """For each rule, a bound on its new rows plus its other unions. -1 if it visits too many rows."""
        tallies = (
            self._dry_run(entries, code, most_visits)[Counter.COUNT :].astype(int).reshape(-1, Tally.COUNT)
        )
        return np.where(tallies[:, Tally.VISITS] < most_visits, tallies[:, Tally.CHANGES], -1)

    def applied(self, entries: Buffer, code: Buffer, most_new: int) -> Changes | Stop:
        """Or why there are none: the rules would change nothing, or make more than so many rows."""
        largest = min(_bits_for(most_new), keys.ID_BITS)
        bits = min(_bits_for(2 * self.rows), largest, _LARGEST_FITTING_BITS)
        while True:
            changes = self._changes(self.processor.zeros(SLOT_WORDS << bits, U64))
            room = min(most_new, _rows_for(bits))
            counters = self._match(
                entries, code, changes.slots, bits, self.classes + 1, room, changes.parents
            )
            if endless := int(counters[Counter.ENDLESS_RULE]):
                raise EndlessRule(endless - 1)
            if not counters[Counter.IS_FULL]:
                if not counters[Counter.CHANGED]:
                    return Stop.SATURATED
                return changes._replace(rows=int(counters[Counter.ROWS]))
            if room == most_new:
                return Stop.ROWS
            bits = min(bits + (_GROWTH_BITS if bits + 1 < _LARGEST_FITTING_BITS else 1), largest)

    def rebuilt(self, changes: Changes) -> Image:
        """With the changes, and all that follows from them by congruence."""
        processor, parents, handles = self.processor, changes.parents, self.handles
        merged, rows = self._merged([self.slots, changes.slots], self.rows + changes.rows, parents)
        numbers, counters = processor.zeros(parents.size, U32), self._counters()
        processor.launch(rebuilding.tally, merged.capacity, merged.slots, numbers, counters)
        counts = processor.download(counters).tolist()
        new = Image.empty(processor, rows, counts[Counter.CLASSES], handles.size)
        processor.launch(rebuilding.number, parents.size, numbers, new.spans, counters := self._counters())
        arrays = new.spans, new.row_keys, new.owners, new.slots
        processor.launch(
            rebuilding.place, merged.capacity, merged.slots, numbers, *arrays, new.bits, counters
        )
        processor.launch(rebuilding.carry_facts, self.facts.size, self.facts, parents, numbers, new.facts)
        processor.launch(rebuilding.carry_handles, handles.size, handles, parents, numbers, new.handles)
        return new._replace(pairs=counts[Counter.PAIRS])

    def picked(self, fact: int) -> list[list[int]]:
        """The key and class of each leaf with a fact, and of each other row whose children all have it."""
        processor, counters = self.processor, self._counters()
        found = processor.zeros(SLOT_WORDS * self.rows, U64)
        processor.launch(
            matching.pick, self.rows, fact, self.row_keys, self.owners, self.facts, found, counters
        )
        size = SLOT_WORDS * int(processor.download(counters)[Counter.ROWS])
        pairs: list[list[int]] = processor.download(found, size).reshape(-1, SLOT_WORDS).tolist()
        return pairs

    def _merged(self, sources: Sequence[Buffer], rows: int, parents: Buffer) -> tuple[Table, int]:
        """After a round without a union, every id in the table is a root."""
        processor = self.processor
        while True:
            table, counters = _table(processor, rows), self._counters()
            for source in sources:
                processor.launch(
                    rebuilding.merge, source.size // SLOT_WORDS, source, *table, parents, counters
                )
            counts = processor.download(counters)
            sources, rows = [table.slots], int(counts[Counter.ROWS])
            if not counts[Counter.CHANGED]:
                return table, rows

    def _dry_run(self, entries: Buffer, code: Buffer, most_visits: int) -> NDArray[Any]:
        """With no table for fresh rows, and no parents, the kernel only tallies."""
        return self._match(entries, code, 0, 0, 0, most_visits, 0)

    def _match(self, entries: Buffer, code: Buffer, *fresh: Buffer | int) -> NDArray[Any]:
        """`fresh` are the parameters of `matching.match` from the one of that name to the parents."""
        rules = entries.size // Entry.COUNT
        counters = self._counters(rules * Tally.COUNT)
        # Lanes share the scans of large classes, and give a small graph enough threads.
        wanted = max(self.rows // max(self.classes, 1), _THREADS_TO_FILL // max(self.rows, 1), 1)
        lane_bits = min(wanted.bit_length() - 1, self.processor.most_lane_bits)
        frozen = self.row_keys, self.owners, self.spans, self.facts, self.slots, self.bits
        self.processor.launch(
            matching.match, self.rows << lane_bits, lane_bits, entries, rules, code, *frozen, *fresh, counters
        )
        return self.processor.download(counters)

    def _changes(self, slots: Buffer) -> Changes:
        ids = self.classes + 1 + slots.size // SLOT_WORDS
        check_ids(ids)
        return Changes(slots, 0, self.processor.zeros(ids, U32))

    def _counters(self, more: int = 0) -> Buffer:
        return self.processor.zeros(Counter.COUNT + more, U64)


def check_ids(count: int) -> None:
    if count > MOST_IDS:
        raise OutOfMemoryError(f"the e-graph needs {count:,} ids, and has only {MOST_IDS:,}", SMALLER_BUDGET)


def _rows_for(bits: int) -> int:
    """At most five slots in eight are used."""
    return (5 << bits) // 8


def _bits_for(rows: int) -> int:
    return max((8 * rows // 5).bit_length(), _FEWEST_BITS)


def _table(processor: Processor, rows: int) -> Table:
    bits = _bits_for(rows)
    return Table(processor.zeros(SLOT_WORDS << bits, U64), bits)
