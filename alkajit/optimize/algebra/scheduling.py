"""Schedules the work for low register pressure.

The order is depth first from each output. In between, any ready step runs early if it frees about as many
values as it defines. A long sum accumulates terms as they become ready, so one value can feed many sums.

This fixes the order of each sum's terms, and so the rounding. `codegen/ordering/` improves the rest later.
"""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from alkajit.ir import Op
from .sum_of_products import SumOfProducts

_MAX_TERMS_AT_ONCE = 2
_FEW_VALUES = 40  # up to this many live values, any order fits in registers
_FEW_ITEMS = 24  # so few are simply computed depth first, unless a sum's order is to be chosen
_FEW_USERS = 3  # once a value has so few users left, they are tried early, so that it can die
_SHORT_CHAIN = 4
_NEVER_EARLY = -1.0
_EAGERNESS = 0.5  # by how much a step may raise the live count, and still run early

# One unit of scheduling: an item, and the slice of its terms to accumulate if it is a sum of several.
ScheduleStep = tuple[int, slice | None]
_ALL_TERMS = slice(None)


class _Schedule(NamedTuple):
    """An order of the steps, and its register pressure."""

    order: list[int]
    peak: int  # the most values live at once


def schedule(dag: SumOfProducts, fused: Container[int], peak_limit: float) -> list[ScheduleStep] | None:
    """Return the best of several schedules. `fused` holds the products that are computed inside sums.

    It may give up, and return None, once `peak_limit` values are live.
    """
    reachable, lengths, levels = dag.reachable(), dag.lengths, dag.levels
    is_short = 0 < len(reachable) <= _FEW_ITEMS and max(levels) <= 1  # and outside loops
    if is_short and max(lengths) <= _MAX_TERMS_AT_ONCE:
        hoisted_first = sorted(reachable, key=levels.__getitem__)
        return [(n, _ALL_TERMS if lengths[n] > 1 else None) for n in hoisted_first if n not in fused]
    graph = _Steps(dag, fused)
    chains = graph.long_chains()
    best = graph.scheduled(_NEVER_EARLY, peak_limit=_FEW_VALUES + 1)
    if not (best := best or graph.scheduled(_EAGERNESS, peak_limit=math.inf if chains else peak_limit)):
        return None
    # The terms of a long chain of additions may all be live, waiting for it. So try running chains first.
    if chains:
        best = graph.scheduled(_NEVER_EARLY, chains, peak_limit=best.peak / 2) or best
    return list(map(graph.steps.__getitem__, best.order))


class _Steps:
    """The steps that compute a DAG, and the dependences among them."""

    def __init__(self, dag: SumOfProducts, fused: Container[int]) -> None:
        self._dag = dag
        self.steps: list[ScheduleStep] = []
        self._operands: list[tuple[int, ...]] = []  # by step
        self._of_item: list[range] = [range(0)] * len(dag.items)
        self._users: dict[int, list[int]] = {}  # by item, the steps that read it
        steps, operands, users, operands_of = self.steps, self._operands, self._users, dag.operands
        for number in dag.reachable():
            if number in fused:
                continue
            first, bases, length = len(steps), operands_of[number], dag.lengths[number]
            if length < 2:
                steps.append((number, None))
                operands.append(tuple(set(bases)) if len(bases) > 1 else tuple(bases))
            elif length <= _MAX_TERMS_AT_ONCE:
                steps.append((number, _ALL_TERMS))
                read = set[int]()
                for base in bases:
                    read.update(operands_of[base] if base in fused else (base,))
                operands.append(tuple(read))
            else:
                for index, base in enumerate(bases):
                    steps.append((number, slice(index, index + 1)))
                    operands.append(tuple(set(operands_of[base])) if base in fused else (base,))
            self._of_item[number], users[number] = range(first, len(steps)), []
        self._items = [item for item, _ in steps]
        for index, read_items in enumerate(operands):
            for operand in read_items:
                users[operand].append(index)
        # The priority of computing each item as an operand: the lowest number first, but loads last.
        self._ranks = list(range(0, -len(dag.items), -1))
        for number, _ in dag.nodes(Op.INPUT):
            self._ranks[number] -= len(dag.items)

    def long_chains(self) -> list[int]:
        """Find the two-term sums that end a long chain of dependent additions."""
        lengths: dict[int, int] = {}
        for (item, terms), operands in zip(self.steps, self._operands, strict=True):
            if terms is _ALL_TERMS:
                longest = 0
                for operand in operands:
                    if operand in lengths and lengths[operand] > longest:
                        longest = lengths[operand]
                lengths[item] = longest + 1
        return [item for item, length in lengths.items() if length > _SHORT_CHAIN]

    def scheduled(
        self, eagerness: float, urgent: Iterable[int] = (), peak_limit: float = math.inf
    ) -> _Schedule | None:
        """Order the steps by list scheduling, `urgent` operands first. Return None on reaching the limit."""
        items, operands, of_item, levels = self._items, self._operands, self._of_item, self._dag.levels
        ranks = self._ranks.copy()
        for item in urgent:
            ranks[item] += len(ranks)
        users = dict(zip(self._users, map(set, self._users.values()), strict=True))  # those yet to run
        steps_left, missing = list(map(len, of_item)), list(map(len, operands))  # -1 once a step has run
        live, order, candidates = set[int](), list[int](), list[int]()

        def issue(index: int) -> None:
            item, missing[index] = items[index], -1
            order.append(index)
            for operand in operands[index]:
                others = users[operand]
                others.remove(index)
                if not others:
                    live.discard(operand)
                elif len(others) <= _FEW_USERS and operand in live:
                    candidates.extend(others)
            steps_left[item] = left = steps_left[item] - 1
            if left:
                if item not in live and levels[item]:
                    live.add(item)
                    candidates.extend(of_item[item])
            elif readers := users[item]:
                if levels[item]:
                    live.add(item)
                for reader in readers:
                    missing[reader] -= 1
                candidates.extend(readers)
            else:
                live.discard(item)

        for index, item in enumerate(items):
            if not levels[item] and not missing[index]:  # hoisted, so it takes no register
                issue(index)
        candidates.clear()
        pending = [index for output in self._dag.outputs for index in of_item[output]][::-1]
        peak = 0
        while candidates or pending:
            if candidates:
                if missing[index := candidates.pop()]:
                    continue
                item, freed = items[index], 0.0
                for operand in operands[index]:
                    if operand in live:
                        freed += 1 / len(users[operand])
                defines = 1 if item not in live and (users[item] or steps_left[item] > 1) else 0
                # A long sum may start early, since its later terms repay its one accumulator.
                if defines - freed > eagerness and (eagerness < 0 or freed * steps_left[item] < 2):
                    continue
            elif missing[index := pending[-1]] > 0:
                first = -1
                for operand in operands[index]:
                    if steps_left[operand] and (first < 0 or ranks[operand] > ranks[first]):
                        first = operand
                pending.extend(reversed(of_item[first]))
                continue
            elif missing[pending.pop()]:
                continue
            issue(index)
            if (count := len(live)) > peak and (peak := count) >= peak_limit:
                return None
        return _Schedule(order, peak) if peak < peak_limit else None
