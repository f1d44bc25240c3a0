"""Grows an e-graph from a program, and takes cheaper programs out of it."""

import functools
from collections.abc import Iterable

from alkajit.egraph.choices import Choices
from alkajit.egraph.search import Contradiction, Search
from alkajit.ir import Builder, Op, Program
from alkajit.optimize import OptimizeOptions, Pass
from .cost_model import Prices
from .dag import Draft
from .local_search import Moves
from .rules import RULES

_PRICE_UNIT = 16  # beside the 1 that every row costs, so that the shorter of two equal forms wins


def searched(
    seeds: list[Program],
    regroup: Pass,
    setting: OptimizeOptions,
    iterations: int,
    rows: int,
    device: str | int,
) -> list[Program]:
    """The first seed is regrouped. The second, if any, is the same program as it was before."""
    search, prices = Search(device), Prices(setting)
    handles = [_add(search, seed) for seed in seeds]
    for first, last in zip(seeds[0].outputs, seeds[-1].outputs, strict=True):
        search.union(handles[0][first], handles[-1][last])
    try:
        search.run(RULES, iterations=iterations, rows=rows)
    except Contradiction:
        return []

    @functools.cache
    def price(op: Op) -> int:
        return _PRICE_UNIT * int(prices[op].sum()) + 1

    def choices_given(free: Iterable[int]) -> Choices:
        return search.choices(lambda head: price(head.op), free)

    found, class_of = [], choices_given(()).class_of
    for seed, its_handles, is_finished in zip(seeds, handles, (True, False), strict=False):
        draft = Draft(seed, list(map(class_of, its_handles)), prices.masks(seed))
        Moves(draft, choices_given, Prices(setting, is_finished), setting.dtype).make_all()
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
