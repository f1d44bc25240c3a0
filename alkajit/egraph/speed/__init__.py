"""The search for a faster program, which `lambdify` runs at effort 1 and 2."""

import functools
from typing import NamedTuple

from alkajit.errors import CaptureError, DriverError, OutOfMemoryError
from alkajit.ir import Program
from alkajit.optimize import OptimizeOptions, Pass
from alkajit.support import locks
from .cost_model import CostModel
from .profitability import is_worth_searching

_MIN_GAIN = 0.02  # the cost model cannot resolve a smaller gain
_FEW_LIVE_VALUES = 14  # above this, each further live value may lower a GPU's occupancy
_ENODES_PER_NODE = 2_000


class _Budget(NamedTuple):
    """The limits of the search at one effort."""

    nodes: int  # a larger program is not searched
    iterations: int
    enodes: int


_BUDGETS = {1: _Budget(100, 6, 2_000), 2: _Budget(4_000, 20, 400_000)}


class Speed(NamedTuple):
    """The optimiser's callback that searches an e-graph for a faster program. Effort 2 runs on `device`."""

    effort: int = 1
    device: str | int = "cpu"  # never changes the result

    def __call__(self, program: Program, regroup: Pass, options: OptimizeOptions) -> Program:
        regrouped, budget = regroup(program), _BUDGETS.get(self.effort)
        # The cost model does not know trip counts.
        if not budget or len(regrouped.nodes) > budget.nodes or regrouped.counters:
            return regrouped
        model = CostModel(options)
        if self.effort == 1 and not is_worth_searching(regrouped, model.masks(regrouped)):
            return regrouped
        with locks.IMPORT:  # most processes never need the engine
            from .searching import find_cheaper

        # Associativity does not find Horner forms, but those can hide an identity. So both are seeds.
        seeds = [regrouped, program] if len(program.nodes) <= budget.nodes else [regrouped]
        enodes = min(budget.enodes, _ENODES_PER_NODE * len(regrouped.nodes))
        run = functools.partial(find_cheaper, seeds, regroup, options, budget.iterations, enodes)
        try:
            found = run(self.device if self.effort > 1 else "cpu")
        except (CaptureError, DriverError, OutOfMemoryError):  # the GPU is missing, full or being captured
            found = run("cpu")
        best, least = regrouped, model.of_program(regrouped) * (1 - _MIN_GAIN)
        max_live = max(regrouped.max_live_values, _FEW_LIVE_VALUES)
        for other in found:
            if ((cost := model.of_program(other)) <= least).all() and other.max_live_values <= max_live:
                best, least = other, cost
        return best
