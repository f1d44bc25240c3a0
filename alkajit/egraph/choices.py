"""Ranks the e-nodes of each e-class by tree cost, for extraction. The order is deterministic."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from alkajit.optimize.rewriting import post_order
from . import keys
from .kernels import costing
from .kernels.sets import Counter
from .processors import U32, U64, Buffer
from .snapshot import Snapshot

T = TypeVar("T")


class ENode(NamedTuple):
    """An operator or a leaf, with e-classes as its operands."""

    head: Any
    args: tuple[int, ...]


class Choices:
    """Each e-class's e-nodes, sorted by tree cost for extraction. The cheapest ones never form a cycle.

    An e-node in one of the `free` classes costs only what its children do. Class ids differ from run to run.
    """

    def __init__(
        self, snapshot: Snapshot, symbols: keys.SymbolTable, cost: Callable[[Any], int], free: Iterable[int]
    ) -> None:
        self.snapshot = snapshot
        self._heads = symbols.heads
        processor = snapshot.processor
        upload, download = processor.upload, processor.download
        op_costs, is_free = np.zeros(symbols.symbol_count, U64), np.zeros(snapshot.n_classes + 1, U32)
        op_costs[list(self._heads)] = [cost(head) for head, _ in self._heads.values()]
        is_free[list(free)] = 1
        unknown = np.full(snapshot.n_classes + 1, 2**64 - 1, U64)
        unknown[0] = 0
        costs, tiebreaks = upload(unknown.copy()), upload(unknown)
        ranks = processor.zeros(2 * snapshot.n_enodes, U64)
        inputs = snapshot.enodes, snapshot.eclasses, upload(op_costs), upload(is_free), costs

        def changes(kernel: Callable[..., None], *arguments: Buffer | int) -> bool:
            counters = processor.zeros(Counter.COUNT, U64)
            processor.launch(kernel, snapshot.n_enodes, *arguments, counters)
            return bool(download(counters)[Counter.CHANGED])

        while changes(costing.relax, *inputs):
            pass
        height = 1
        while changes(costing.break_ties, height, *inputs, tiebreaks, ranks):
            height += 1
        self._keys, self._ranks = download(snapshot.enodes), download(ranks).reshape(-1, 2)
        self._spans, self._tiebreaks = download(snapshot.spans).reshape(-1, 2), download(tiebreaks)
        self._handles = download(snapshot.handles)
        self._enodes: dict[int, list[ENode]] = {}

    def class_of(self, handle: int) -> int:
        return int(self._handles[handle])

    def enodes(self, eclass: int) -> list[ENode]:
        if eclass not in self._enodes:
            start, stop = self._spans[eclass].tolist()
            ranked = zip(self._ranks[start:stop].tolist(), self._keys[start:stop].tolist(), strict=True)
            self._enodes[eclass] = [self._decoded(key) for _, key in sorted(ranked)]
        return self._enodes[eclass]

    def built(self, roots: Iterable[int], make: Callable[[Any, list[T]], T]) -> list[T]:
        """Build each root's cheapest tree, bottom up. `make` takes a head and its built operands."""
        roots, done = list(roots), dict[int, T]()
        for eclass in post_order(roots, lambda eclass: self.enodes(eclass)[0].args):
            head, args = self.enodes(eclass)[0]
            done[eclass] = make(head, [done[arg] for arg in args])
        return [done[root] for root in roots]

    def _decoded(self, key: int) -> ENode:
        symbol, args = keys.unpacked(key)
        head, arity = self._heads[symbol]
        if keys.commutes(key) and self._tiebreaks[args[1]] < self._tiebreaks[args[0]]:
            args = args[::-1]
        while len(args) < arity:  # the last child is a chain of PAIRs
            args = args[:-1] + keys.unpacked(int(self._keys[self._spans[args[-1], 0]]))[1]
        return ENode(head, args)
