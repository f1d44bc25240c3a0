"""The search for a faster program, which `lambdify` runs at effort 1 and 2."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from ...errors import CaptureError, DriverError, OutOfMemoryError
from ...ir import Builder, Op, Program
from ...optimize import Pass, Setting
from ..choices import Choices
from ..search import Contradiction, Search
from .draft import Draft
from .moves import Moves
from .prices import Prices
from .prospects import has_prospects
from .rules import RULES

_PRICE_UNIT = 16  # beside the 1 that every row costs, so that the shorter of two equal forms wins
_LEAST_GAIN = 0.02  # the prices cannot tell a smaller one
_MOST_GROWTH_OF_LIVE_VALUES, _FEW_LIVE_VALUES = 1.1, 14
_FREE = 2**31  # sharers, among which any price is nothing


class _Budget(NamedTuple):
    nodes: int  # of a program that is searched
    iterations: int
    rows: int


_BUDGETS = {1: _Budget(100, 6, 2_000), 2: _Budget(4_000, 20, 100_000)}


class Speed(NamedTuple):
    """The device, a word or a GPU's ordinal, is for the large search. It never changes the result."""

    effort: int = 1
    device: str | int = "cpu"

    def __call__(self, program: Program, regroup: Pass, setting: Setting) -> Program:
        directed = regroup(program)
        # The prices do not know how often a loop runs.
        if not self.effort or len(directed.nodes) > _BUDGETS[self.effort].nodes or directed.counters:
            return directed
        prices = Prices(setting)
        if self.effort == 1 and not has_prospects(directed, prices.masks(directed)):
            return directed
        search = functools.partial(
            _searched, directed, program, regroup, _BUDGETS[self.effort], prices, setting
        )
        try:
            found = search(self.device if self.effort > 1 else "cpu")
        except (CaptureError, DriverError, OutOfMemoryError):  # the GPU is missing, full or being captured
            found = search("cpu")
        best, least = directed, prices.of_program(directed) * (1 - _LEAST_GAIN)
        most_live = max(_MOST_GROWTH_OF_LIVE_VALUES * directed.most_live_values, _FEW_LIVE_VALUES)
        for other in found:
            if ((price := prices.of_program(other)) <= least).all() and other.most_live_values <= most_live:
                best, least = other, price
        return best


def _searched(
    directed: Program,
    written: Program,
    regroup: Pass,
    budget: _Budget,
    prices: Prices,
    setting: Setting,
    device: str | int,
) -> list[Program]:
    """Associativity does not find Horner forms, and those can hide an identity. So both are seeds."""
    search = Search(device)
    seeds = [directed, written] if len(written.nodes) <= budget.nodes else [directed]
    handles = [_add(search, seed) for seed in seeds]
    for first, last in zip(directed.outputs, seeds[-1].outputs, strict=True):
        search.union(handles[0][first], handles[-1][last])
    try:
        search.run(RULES, iterations=budget.iterations, rows=budget.rows)
    except Contradiction:
        return []

    @functools.cache
    def price(op: Op) -> int:
        return _PRICE_UNIT * int(prices[op].sum()) + 1

    def choices_given(free: Iterable[int]) -> Choices:
        return search.choices(lambda head: price(head.op), dict.fromkeys(free, _FREE))

    found, class_of = [], choices_given(()).class_of
    for seed, its_handles, is_finished in zip(seeds, handles, (True, False), strict=False):
        draft = Draft(seed, list(map(class_of, its_handles)), prices.masks(seed))
        Moves(draft, choices_given, prices, setting.dtype, fuses=is_finished).make_all()
        if draft.has_changed:
            found.append(draft.program() if is_finished else regroup(draft.program()))
    return found


def _add(search: Search, program: Program) -> list[int]:
    """With MULADD and RSQRT as their parts."""
    builder, moved = Builder(), list[int]()
    for node in program.nodes:
        args = [moved[arg] for arg in node.args]
        if node.op is Op.MULADD:
            moved.append(builder.apply(Op.ADD, builder.apply(Op.MUL, *args[:2]), args[2]))
        elif node.op is Op.RSQRT:
            moved.append(builder.apply(Op.DIV, builder.constant(1), builder.apply(Op.SQRT, *args)))
        else:
            moved.append(builder.copy(node, args))
    plain = builder.replacing(program, moved)
    handles = search.add(plain)
    return [handles[position] for position in plain.outputs]
