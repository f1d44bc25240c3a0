"""Orders the work so that few values are live at once, and so fit in registers.

It goes depth first from each output. In between, it does all work that is ready and frees about as many
values as it makes. A long sum takes its terms as they come, so one value can serve many sums and then die.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from alkajit.ir import Node, Op
from .forms import Forms, Monomial, operands_of

_LONGEST_SUM_AT_ONCE = 2
_FEW_VALUES = 40  # with no more, any order fits
_FEW_USERS = 3  # with no more left, those of a value are tried early, since it may then die
_SHORT_CHAIN = 4
_NEVER_EARLY = -1
_EAGERNESS = (0.0, 0.5, 2 / 3)  # how many more values a step may leave, and still be taken early


class Step(NamedTuple):
    item: int
    terms: range  # that it adds to a sum, or empty
    operands: tuple[int, ...]


class _Order(NamedTuple):
    excess: int  # live values beyond a few, added up over the steps
    peak: int  # of live values
    steps: list[Step]


def order_steps(forms: Forms, needed: Sequence[int], fused: dict[int, Monomial]) -> list[Step]:
    """`fused` has each product that is computed only within sums."""
    factors = {number: operands_of((product,)) for number, product in fused.items()}
    steps: list[Step] = []
    for number in needed:
        item = forms.items[number]
        if isinstance(item, Node) or len(item) == 1:
            steps += [] if number in fused else [Step(number, range(0), tuple(set(operands_of(item))))]
            continue
        size = len(item) if len(item) <= _LONGEST_SUM_AT_ONCE else 1
        for start in range(0, len(item), size):
            bases = operands_of(item[start : start + size])
            operands = {one for base in bases for one in factors.get(base, (base,))}
            steps.append(Step(number, range(start, start + size), tuple(operands)))
    best = _Scheduler(forms, steps, _NEVER_EARLY).run()
    for eagerness in _EAGERNESS if best.excess else ():
        other = _Scheduler(forms, steps, eagerness).run()
        best = min(best, other, key=lambda order: order.excess)
    # All the terms of a long chain of additions may have waited for it. Otherwise they are better off first.
    if chains := _long_chains(steps):
        other = _Scheduler(forms, steps, _NEVER_EARLY, chains).run()
        best = other if 2 * other.peak < best.peak else best
    return best.steps


def _long_chains(steps: Sequence[Step]) -> set[int]:
    """The items that end one."""
    lengths: dict[int, int] = {}
    for step in steps:
        if len(step.terms) == _LONGEST_SUM_AT_ONCE:
            lengths[step.item] = 1 + max(lengths.get(operand, 0) for operand in step.operands)
    return {item for item, length in lengths.items() if length > _SHORT_CHAIN}


class _Scheduler:
    def __init__(
        self, forms: Forms, steps: Sequence[Step], eagerness: float, urgent: Container[int] = ()
    ) -> None:
        self._urgent = urgent
        self._forms = forms
        self._steps = steps
        self._eagerness = eagerness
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
        self._order: list[Step] = []
        self._excess = self._peak = 0

    def run(self) -> _Order:
        steps, missing, levels = self._steps, self._missing, self._forms.levels
        for index, step in enumerate(steps):
            if not levels[step.item] and not missing[index]:  # computed beforehand, and kept in no register
                self._take(index)
        self._candidates.clear()
        pending = [index for output in self._forms.outputs for index in self._by_item[output]][::-1]
        while pending:
            if missing[index := pending[-1]] > 0:
                operand = max([one for one in steps[index].operands if self._steps_left[one]], key=self._rank)
                pending += self._by_item[operand][::-1]
            elif missing[pending.pop()] == 0:
                self._take(index)
                while self._candidates:
                    if missing[index := self._candidates.pop()] == 0 and self._is_cheap(steps[index]):
                        self._take(index)
        return _Order(self._excess, self._peak, self._order)

    def _rank(self, item: int) -> tuple[bool, bool, int]:
        """Loads go last."""
        return self._forms.node(item, Op.INPUT) is None, item in self._urgent, -item

    def _is_cheap(self, step: Step) -> bool:
        users, live = self._users, self._live
        made = step.item not in live and (bool(users[step.item]) or self._steps_left[step.item] > 1)
        return made - sum([1 / len(users[one]) for one in step.operands if one in live]) <= self._eagerness

    def _take(self, index: int) -> None:
        step, live, users, missing = self._steps[index], self._live, self._users, self._missing
        item, missing[index] = step.item, -1
        self._order.append(step)
        for operand in step.operands:
            (others := users[operand]).remove(index)
            if not others:
                live.discard(operand)
            elif len(others) <= _FEW_USERS and operand in live:
                self._candidates += others
        self._steps_left[item] -= 1
        if item not in live and self._forms.levels[item]:
            live.add(item)
            self._candidates += self._by_item[item]
        if not self._steps_left[item]:
            for user in users[item]:
                missing[user] -= 1
            self._candidates += users[item]
            if not users[item]:
                live.discard(item)
        self._peak = max(self._peak, len(live))
        self._excess += max(len(live) - _FEW_VALUES, 0)
