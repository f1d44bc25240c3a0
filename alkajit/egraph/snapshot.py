"""A compact e-graph on one processor. Each step returns a new snapshot, so a failure loses nothing."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.errors import OutOfMemoryError
from . import keys
from .kernels import matching, rebuilding
from .kernels.matching import EntryField, Tally
from .kernels.sets import SLOT_WORDS, Counter
from .processors import SMALLER_BUDGET, U32, U64, Buffer, Processor

MAX_IDS = keys.ID_MASK
_MIN_BITS = 6
_GROWTH_BITS, _MAX_FITTING_BITS = 2, keys.ID_BITS - 1
_NO_LIMIT = 2**62
_THREADS_TO_FILL = 2**18


class Stop(StrEnum):
    """Why a run ended. Each member equals its name in lower case."""

    SATURATED = "saturated"
    ITERATIONS = "iterations"
    ROWS = "rows"  # the budget of e-nodes


class RunawayRule(Exception):
    """Raised when a rule has too many matches at one e-node. The argument is the rule's index."""


class Changes(NamedTuple):
    """The pending changes to a snapshot: a table of new e-nodes, and a union-find of the merged classes."""

    slots: Buffer
    n_enodes: int
    parents: Buffer  # the new classes' ids follow those of the snapshot


class Snapshot(NamedTuple):
    """The arrays of a rebuilt e-graph: its e-nodes grouped by class, and their hashcons table."""

    processor: Processor
    n_enodes: int
    n_classes: int
    enodes: Buffer  # their keys. Those of one class are contiguous.
    eclasses: Buffer  # the class of each e-node
    spans: Buffer  # by class: where its e-nodes start and end
    facts: Buffer  # by class
    handles: Buffer  # the class of each term that was added
    slots: Buffer  # the hashcons table, with open addressing. A slot is an e-node's key and its class.
    n_pairs: int = 0  # the e-nodes that only chain arguments. Each is a class of its own.

    @classmethod
    def empty(
        cls, processor: Processor, n_enodes: int = 0, n_classes: int = 0, n_handles: int = 0
    ) -> Snapshot:
        """Allocate a zeroed snapshot with room for so many e-nodes, classes and handles."""
        return cls(
            processor,
            n_enodes,
            n_classes,
            enodes=processor.zeros(n_enodes, U64),
            eclasses=processor.zeros(n_enodes, U32),
            spans=processor.zeros(2 * n_classes + 2, U32),
            facts=processor.zeros(n_classes + 1, U32),
            handles=processor.zeros(n_handles, U32),
            slots=_new_table(processor, _bits_for(n_enodes)),
        )

    @property
    def n_visible_enodes(self) -> int:
        """The number of e-nodes, without the internal PAIR e-nodes that hold operand lists."""
        return self.n_enodes - self.n_pairs

    def on(self, processor: Processor) -> Snapshot:
        moved: list[Any] = [
            processor.upload(self.processor.download(part)) if isinstance(part, Buffer) else part
            for part in self[1:]
        ]
        return Snapshot(processor, *moved)

    def extended(
        self, slots: NDArray[Any], pairs: NDArray[Any], facts: NDArray[Any], handles: NDArray[Any]
    ) -> Snapshot:
        """Return a rebuilt snapshot with the new e-nodes in `slots`, and each pair of classes merged."""
        upload, launch = self.processor.upload, self.processor.launch
        changes = self._changes(upload(slots))._replace(n_enodes=len(slots))
        launch(rebuilding.union_pairs, len(pairs), upload(pairs), changes.parents, self._counters())
        return self._replace(facts=upload(facts), handles=upload(handles)).rebuilt(changes)

    def deduce(self, entries: Buffer, code: Buffer) -> None:
        """Run the rules that only add facts, in place, to their fixed point."""
        while entries.size and self._dry_run(entries, code, _NO_LIMIT)[Counter.CHANGED]:
            pass

    def count_changes(self, entries: Buffer, code: Buffer, max_visits: int) -> NDArray[Any]:
        """Bound each rule's changes by a dry run. A rule that scans `max_visits` e-nodes gets -1."""
        counters = self._dry_run(entries, code, max_visits)
        tallies = counters[Counter.COUNT :].astype(int).reshape(-1, Tally.COUNT)
        return np.where(tallies[:, Tally.VISITS] < max_visits, tallies[:, Tally.CHANGES], -1)

    def applied(self, entries: Buffer, code: Buffer, max_new: int) -> Changes | Stop:
        """Apply the rules once and return the changes. `Stop` if none, or if over `max_new` e-nodes."""
        largest = min(_bits_for(max_new), keys.ID_BITS)
        bits = min(_bits_for(2 * self.n_enodes), largest, _MAX_FITTING_BITS)
        while True:
            changes = self._changes(_new_table(self.processor, bits))
            room = min(max_new, _enodes_for(bits))
            fresh = changes.slots, bits, self.n_classes + 1, room, changes.parents
            counters = self._match(entries, code, *fresh)
            if runaway := int(counters[Counter.RUNAWAY_RULE]):
                raise RunawayRule(runaway - 1)
            if not counters[Counter.IS_FULL]:
                if not counters[Counter.CHANGED]:
                    return Stop.SATURATED
                return changes._replace(n_enodes=int(counters[Counter.ENODES]))
            if room == max_new:
                return Stop.ROWS
            bits = min(bits + (_GROWTH_BITS if bits + 1 < _MAX_FITTING_BITS else 1), largest)

    def rebuilt(self, changes: Changes) -> Snapshot:
        """Return a snapshot with the changes applied and congruence restored."""
        processor, parents, handles = self.processor, changes.parents, self.handles
        sources = [self.slots, changes.slots]
        merged, n_enodes = self._merged(sources, self.n_enodes + changes.n_enodes, parents)
        new_ids, counters = processor.zeros(parents.size, U32), self._counters()
        processor.launch(rebuilding.count_sizes, _n_slots(merged), merged, new_ids, counters)
        counts = processor.download(counters).tolist()
        new = Snapshot.empty(processor, n_enodes, counts[Counter.CLASSES], handles.size)
        processor.launch(rebuilding.renumber, parents.size, new_ids, new.spans, counters := self._counters())
        arrays = new.spans, new.enodes, new.eclasses, new.slots, _bits_for(n_enodes)
        processor.launch(rebuilding.compact, _n_slots(merged), merged, new_ids, *arrays, counters)
        processor.launch(rebuilding.remap_facts, self.facts.size, self.facts, parents, new_ids, new.facts)
        processor.launch(rebuilding.remap_handles, handles.size, handles, parents, new_ids, new.handles)
        return new._replace(n_pairs=counts[Counter.PAIRS])

    def enodes_with_fact(self, fact: int) -> list[list[int]]:
        """List the key and class of each leaf with the fact, and each e-node whose children all have it."""
        processor, counters = self.processor, self._counters()
        found = processor.zeros(SLOT_WORDS * self.n_enodes, U64)
        arrays = self.enodes, self.eclasses, self.facts
        processor.launch(matching.collect, self.n_enodes, fact, *arrays, found, counters)
        size = SLOT_WORDS * int(processor.download(counters)[Counter.ENODES])
        pairs: list[list[int]] = processor.download(found, size).reshape(-1, SLOT_WORDS).tolist()
        return pairs

    def _merged(self, sources: Sequence[Buffer], n_enodes: int, parents: Buffer) -> tuple[Buffer, int]:
        """Rehash the e-nodes under canonical ids until a round makes no union. Return the table and count."""
        processor = self.processor
        while True:
            bits, counters = _bits_for(n_enodes), self._counters()
            table = _new_table(processor, bits)
            for source in sources:
                processor.launch(rebuilding.merge, _n_slots(source), source, table, bits, parents, counters)
            counts = processor.download(counters)
            sources, n_enodes = [table], int(counts[Counter.ENODES])
            if not counts[Counter.CHANGED]:
                return table, n_enodes

    def _dry_run(self, entries: Buffer, code: Buffer, max_visits: int) -> NDArray[Any]:
        """Match without a table for new e-nodes or a union-find, so that the kernel only counts."""
        return self._match(entries, code, 0, 0, 0, max_visits, 0)

    def _match(self, entries: Buffer, code: Buffer, *fresh: Buffer | int) -> NDArray[Any]:
        """Launch `matching.match` and return its counters. `fresh` is its arguments `fresh` to `parents`."""
        rules = entries.size // EntryField.COUNT
        counters = self._counters(rules * Tally.COUNT)
        # GPU lanes divide the scans of large classes, and give a small graph enough threads.
        wanted = max(self.n_enodes // max(self.n_classes, 1), _THREADS_TO_FILL // max(self.n_enodes, 1), 1)
        lane_bits = min(wanted.bit_length() - 1, self.processor.max_lane_bits)
        frozen = self.enodes, self.eclasses, self.spans, self.facts, self.slots, _bits_for(self.n_enodes)
        arguments = lane_bits, entries, rules, code, *frozen, *fresh, counters
        self.processor.launch(matching.match, self.n_enodes << lane_bits, *arguments)
        return self.processor.download(counters)

    def _changes(self, slots: Buffer) -> Changes:
        ids = self.n_classes + 1 + _n_slots(slots)
        check_ids(ids)
        return Changes(slots, 0, self.processor.zeros(ids, U32))

    def _counters(self, more: int = 0) -> Buffer:
        return self.processor.zeros(Counter.COUNT + more, U64)


def check_ids(count: int) -> None:
    if count > MAX_IDS:
        raise OutOfMemoryError(f"the e-graph needs {count:,} ids, and has only {MAX_IDS:,}", SMALLER_BUDGET)


def _enodes_for(bits: int) -> int:
    """Return how many e-nodes a table of 2**bits slots holds, at a load factor of 5/8."""
    return (5 << bits) // 8


def _bits_for(n_enodes: int) -> int:
    return max((8 * n_enodes // 5).bit_length(), _MIN_BITS)


def _new_table(processor: Processor, bits: int) -> Buffer:
    return processor.zeros(SLOT_WORDS << bits, U64)


def _n_slots(table: Buffer) -> int:
    return table.size // SLOT_WORDS
