"""The generic e-graph. A term's "head" is its operator or leaf. Changes are queued until a rebuild."""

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
from .kernels.matching import EntryField
from .processors import U32, U64, Buffer, Processor, processor
from .snapshot import Changes, RunawayRule, Snapshot, Stop, check_ids

# The sizes from which a GPU is faster, and from which it also repays starting CUDA.
_ENODES_FOR_GPU, _ENODES_TO_START_GPU = 2**11, 2**15
_MAX_UNMERGED_PER_ENODE = 16
_MAX_VISITS_PER_ENODE = 32  # by one rule in one iteration, for each e-node of the budget


class Engine:
    """An e-graph with equality saturation. Each added term gets a handle: an id that survives rebuilds.

    Handles count from 0. `device` is "auto", "cpu", "cuda" or a GPU's ordinal.
    """

    def __init__(self, device: str | int, is_commutative: Callable[[Any], bool]) -> None:
        self._may_move = device == "auto"
        ordinal = device if isinstance(device, int) else 0 if device == "cuda" else None
        self._snapshot = Snapshot.empty(processor(ordinal))
        self.symbols = keys.SymbolTable(is_commutative)
        self._handles: dict[tuple[int, ...], int] = {}  # by template and the children's handles
        self._pending: list[tuple[int, ...]] = []
        self._unions: list[tuple[int, int]] = []
        self._facts: dict[int, int] = {}

    @property
    def processor(self) -> Processor:
        return self._snapshot.processor

    def add(self, head: Hashable, args: Sequence[int] = ()) -> int:
        return self.symbols.encode(head, args, self._add_enode)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Remove the terms that the block has added, if it raises."""
        count = len(self._pending)
        try:
            yield
        except BaseException:
            for enode in self._pending[count:]:
                del self._handles[enode]
            del self._pending[count:]
            raise

    def union(self, first: int, second: int) -> None:
        self._unions.append((first, second))

    def add_facts(self, handle: int, facts: int) -> None:
        """Add facts to a term's class. Facts are bits that the guards of rules test."""
        self._facts[handle] = self._facts.get(handle, 0) | facts

    def rebuilt(self, equal: Sequence[tuple[int, int]] = ()) -> Snapshot:
        """Apply the queued changes, and restore congruence. `equal` adds unions, as (handle, class id)."""
        if not (self._pending or self._unions or self._facts or equal):
            return self._snapshot
        snapshot, count = self._snapshot, len(self._pending)
        new = np.arange(snapshot.n_classes + 1, snapshot.n_classes + 1 + count, dtype=U32)
        classes = np.concatenate([snapshot.processor.download(snapshot.handles), new])
        facts = np.concatenate([snapshot.processor.download(snapshot.facts), np.zeros(count, U32)])
        class_of = classes.tolist()
        np.bitwise_or.at(facts, classes[list(self._facts)], np.array(list(self._facts.values()), U32))
        packed = [keys.packed(template, [class_of[a] for a in args]) for template, *args in self._pending]
        pairs = [(class_of[a], class_of[b]) for a, b in self._unions]
        pairs += [(class_of[handle], eclass) for handle, eclass in equal]
        slots = np.stack([np.array(packed, U64), new], axis=1)
        self._snapshot = snapshot.extended(slots, np.array(pairs, U32), facts, classes)
        self._pending, self._unions, self._facts = [], [], {}
        return self._snapshot

    def are_equal(self, first: int, second: int) -> bool:
        classes = self.processor.download(self.rebuilt().handles, max(first, second) + 1)
        return bool(classes[first] == classes[second])

    def run(self, rules: Sequence[Rewrite], iterations: int, max_enodes: int) -> Stop:
        """Apply all rules in each iteration. An iteration that would leave over `max_enodes` is undone."""
        for snapshot, entries, code in self._iterations(rules, iterations):
            try:
                changes = snapshot.applied(entries, code, _MAX_UNMERGED_PER_ENODE * max_enodes)
            except RunawayRule as runaway:
                name = [rule.name for rule in rules if rule.right is not None][runaway.args[0]]
                raise ArgumentValueError(
                    f"the rule {name!r} matches one e-node in many millions of ways",
                    "The graph is as it was. Give the rule a smaller left side.",
                ) from None
            if isinstance(changes, Stop):
                return changes
            snapshot = snapshot.rebuilt(changes)
            if snapshot.n_visible_enodes > max_enodes:
                return Stop.ROWS
            self._snapshot = snapshot
        return Stop.ITERATIONS

    def run_with_backoff(
        self, rules: Sequence[Rewrite], iterations: int, max_enodes: int, after_each: Callable[[], None]
    ) -> Stop:
        """Run with back-off scheduling: rules that might exceed the budget skip an iteration, largest first.

        A rule that takes too long to match is dropped for the rest of the run.
        """
        dropped = np.zeros(sum(rule.right is not None for rule in rules), bool)
        for snapshot, entries, code in self._iterations(rules, iterations):
            upload, active = snapshot.processor.upload, np.flatnonzero(~dropped)
            listed = snapshot.processor.download(entries).reshape(-1, EntryField.COUNT)[active]
            counts = snapshot.count_changes(upload(listed), code, _MAX_VISITS_PER_ENODE * max_enodes)
            dropped[active[counts < 0]] = True
            order = np.argsort(counts, kind="stable")[np.count_nonzero(counts <= 0) :]  # the rules that add
            admitted = order[np.cumsum(counts[order]) <= max_enodes - snapshot.n_enodes]
            if not admitted.size:
                return Stop.ROWS if order.size or dropped.any() else Stop.SATURATED
            changes = snapshot.applied(upload(listed[admitted]), code, int(counts[admitted].sum()))
            assert isinstance(changes, Changes)  # the dry run found changes, and bounded them
            self._snapshot = snapshot.rebuilt(changes)
            after_each()
        return Stop.ITERATIONS

    def choices(self, cost: Callable[[Any], int], free: Iterable[int] = ()) -> Choices:
        return Choices(self.rebuilt(), self.symbols, cost, free)

    def _add_enode(self, template: int, args: Sequence[int]) -> int:
        enode = template, *(sorted(args) if keys.commutes(template) else args)
        if enode not in self._handles:
            check_ids(max(self._snapshot.n_classes + len(self._pending) + 2, self.symbols.symbol_count))
            self._handles[enode] = len(self._handles)
            self._pending.append(enode)
        return self._handles[enode]

    def _iterations(self, rules: Sequence[Rewrite], count: int) -> Iterator[tuple[Snapshot, Buffer, Buffer]]:
        """For each iteration, propagate facts, then yield the snapshot and the rules' entries and code."""
        deducing = assemble([rule for rule in rules if rule.right is None], self.symbols)
        rewriting = assemble([rule for rule in rules if rule.right is not None], self.symbols)
        loaded = functools.cache(lambda processor: list(map(processor.upload, (*deducing, *rewriting))))
        for _ in range(count):
            snapshot = self._placed()
            buffers = loaded(snapshot.processor)
            snapshot.deduce(*buffers[:2])
            yield snapshot, buffers[2], buffers[3]

    def _placed(self) -> Snapshot:
        """Rebuild, and move the e-graph to a GPU once it is large enough. Results do not depend on that."""
        snapshot = self.rebuilt()
        if self._may_move and snapshot.n_enodes >= (_ENODES_FOR_GPU if is_open(0) else _ENODES_TO_START_GPU):
            self._may_move = False
            if driver.device_count():
                with contextlib.suppress(AlkajitError):  # the GPU may be full, or capturing
                    self._snapshot = snapshot.on(processor(0))
        return self._snapshot
