"""Schedules the work for low register pressure.

The order is depth first from each output. In between, any ready step runs early if it frees about as many
values as it defines. A long sum accumulates terms as they become ready, so one value can feed many sums.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from alkajit.ir import Node, Op
from .sum_of_products import Monomial, SumOfProducts, operands_of

_MAX_TERMS_AT_ONCE = 2
_FEW_VALUES = 40  # up to this many live values, any order fits in registers
_FEW_USERS = 3  # once a value has so few users left, they are tried early, so that it can die
_SHORT_CHAIN = 4
_NEVER_EARLY = -1
_EAGERNESS = (0.0, 0.5, 2 / 3)  # by how much a step may raise the live count, and still run early


class ScheduleStep(NamedTuple):
    """One unit of scheduling: computing a subexpression, or accumulating some of a sum's terms."""

    item: int
    terms: range  # empty unless the item is a sum
    operands: tuple[int, ...]


def schedule(dag: SumOfProducts, reachable: Sequence[int], fused: dict[int, Monomial]) -> list[ScheduleStep]:
    """Return the best of several schedules. `fused` holds the products that are computed inside sums."""
    factors = {number: operands_of((product,)) for number, product in fused.items()}
    steps: list[ScheduleStep] = []
    for number in reachable:
        item = dag.items[number]
        if isinstance(item, Node) or len(item) == 1:
            if number not in fused:
                steps.append(ScheduleStep(number, range(0), tuple(set(operands_of(item)))))
            continue
        size = len(item) if len(item) <= _MAX_TERMS_AT_ONCE else 1
        for start in range(0, len(item), size):
            bases = operands_of(item[start : start + size])
            operands = {arg for base in bases for arg in factors.get(base, (base,))}
            steps.append(ScheduleStep(number, range(start, start + size), tuple(operands)))
    best = _Schedule(dag, steps, _NEVER_EARLY)
    for eagerness in _EAGERNESS if best.excess else ():
        best = min(best, _Schedule(dag, steps, eagerness), key=lambda other: other.excess)
    # The terms of a long chain of additions may all be live, waiting for it. So try running chains first.
    if chains := _long_chains(steps):
        other = _Schedule(dag, steps, _NEVER_EARLY, chains)
        best = other if 2 * other.peak < best.peak else best
    return best.order


def _long_chains(steps: Sequence[ScheduleStep]) -> set[int]:
    """Find the two-term sums that end a long chain of dependent additions."""
    lengths: dict[int, int] = {}
    for step in steps:
        if len(step.terms) == _MAX_TERMS_AT_ONCE:
            lengths[step.item] = 1 + max(lengths.get(operand, 0) for operand in step.operands)
    return {item for item, length in lengths.items() if length > _SHORT_CHAIN}


class _Schedule:
    """An order of the steps by list scheduling, and its register pressure. `urgent` operands go first."""

    def __init__(
        self, dag: SumOfProducts, steps: Sequence[ScheduleStep], eagerness: float, urgent: Container[int] = ()
    ) -> None:
        self._dag, self._steps = dag, steps
        self._eagerness, self._urgent = eagerness, urgent
        self._by_item: dict[int, list[int]] = defaultdict(list)
        self._users: dict[int, set[int]] = defaultdict(set)  # the steps that have yet to read each item
        for index, step in enumerate(steps):
            self._by_item[step.item].append(index)
            for operand in step.operands:
                self._users[operand].add(index)
        self._steps_left = {item: len(indices) for item, indices in self._by_item.items()}
        self._missing = [len(step.operands) for step in steps]  # or -1 once it is done
        self._live: set[int] = set()
        self._candidates: list[int] = []
        self.order: list[ScheduleStep] = []
        self.excess = 0  # live values beyond _FEW_VALUES, summed over the steps
        self.peak = 0  # the most values live at once
        self._run()

    def _run(self) -> None:
        steps, missing, levels = self._steps, self._missing, self._dag.levels
        for index, step in enumerate(steps):
            if not levels[step.item] and not missing[index]:  # hoisted, so it takes no register
                self._issue(index)
        self._candidates.clear()
        pending = [index for output in self._dag.outputs for index in self._by_item[output]][::-1]
        while pending:
            if missing[index := pending[-1]] > 0:
                operand = max([arg for arg in steps[index].operands if self._steps_left[arg]], key=self._rank)
                pending += self._by_item[operand][::-1]
            elif missing[pending.pop()] == 0:
                self._issue(index)
                while self._candidates:
                    if missing[index := self._candidates.pop()] == 0 and self._is_cheap(steps[index]):
                        self._issue(index)

    def _rank(self, item: int) -> tuple[bool, bool, int]:
        """Give the priority of computing an operand next. Loads go last."""
        return self._dag.node(item, Op.INPUT) is None, item in self._urgent, -item

    def _is_cheap(self, step: ScheduleStep) -> bool:
        users, live = self._users, self._live
        defines = step.item not in live and (bool(users[step.item]) or self._steps_left[step.item] > 1)
        return defines - sum([1 / len(users[arg]) for arg in step.operands if arg in live]) <= self._eagerness

    def _issue(self, index: int) -> None:
        step, live, users, missing = self._steps[index], self._live, self._users, self._missing
        item, missing[index] = step.item, -1
        self.order.append(step)
        for operand in step.operands:
            (others := users[operand]).remove(index)
            if not others:
                live.discard(operand)
            elif len(others) <= _FEW_USERS and operand in live:
                self._candidates += others
        self._steps_left[item] -= 1
        if item not in live and self._dag.levels[item]:
            live.add(item)
            self._candidates += self._by_item[item]
        if not self._steps_left[item]:
            for user in users[item]:
                missing[user] -= 1
            self._candidates += users[item]
            if not users[item]:
                live.discard(item)
        self.peak = max(self.peak, len(live))
        self.excess += max(len(live) - _FEW_VALUES, 0)
