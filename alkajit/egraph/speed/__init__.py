"""The search for a faster program, which `lambdify` runs at effort 1 and 2."""

import functools
from typing import NamedTuple

from alkajit.errors import CaptureError, DriverError, OutOfMemoryError
from alkajit.ir import Program
from alkajit.optimize import OptimizeOptions, Pass
from alkajit.support import lazy
from .cost_model import Prices
from .profitability import has_prospects

_LEAST_GAIN = 0.02  # the prices cannot tell a smaller one
_FEW_LIVE_VALUES = 14  # above it, any more may cost a GPU some of its threads
_ROWS_PER_NODE = 2_000


class _Budget(NamedTuple):
    nodes: int  # of a program that is searched
    iterations: int
    rows: int


_BUDGETS = {1: _Budget(100, 6, 2_000), 2: _Budget(4_000, 20, 400_000)}


class Speed(NamedTuple):
    """The device, a word or a GPU's ordinal, is for the large search. It never changes the result."""

    effort: int = 1
    device: str | int = "cpu"

    def __call__(self, program: Program, regroup: Pass, setting: OptimizeOptions) -> Program:
        directed, budget = regroup(program), _BUDGETS.get(self.effort)
        # The prices do not know how often a loop runs.
        if not budget or len(directed.nodes) > budget.nodes or directed.counters:
            return directed
        prices = Prices(setting)
        if self.effort == 1 and not has_prospects(directed, prices.masks(directed)):
            return directed
        with lazy.lock:  # most processes never need the engine
            from .searching import searched

        # Associativity does not find Horner forms, and those can hide an identity. So both are seeds.
        seeds = [directed, program] if len(program.nodes) <= budget.nodes else [directed]
        rows = min(budget.rows, _ROWS_PER_NODE * len(directed.nodes))
        search = functools.partial(searched, seeds, regroup, setting, budget.iterations, rows)
        try:
            found = search(self.device if self.effort > 1 else "cpu")
        except (CaptureError, DriverError, OutOfMemoryError):  # the GPU is missing, full or being captured
            found = search("cpu")
        best, least = directed, prices.of_program(directed) * (1 - _LEAST_GAIN)
        most_live = max(directed.most_live_values, _FEW_LIVE_VALUES)
        for other in found:
            if ((price := prices.of_program(other)) <= least).all() and other.most_live_values <= most_live:
                best, least = other, price
        return best
