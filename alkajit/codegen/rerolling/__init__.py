"""Rerolls what repeats in a program that is too long for the instruction cache.

`steps.py` cuts the program into steps, `runs.py` finds those that repeat, `costs.py` judges the loop, and
`optimize/reroll/` builds it.
"""

import functools

from alkajit.codegen.code_size import FIRST_LEVEL
from alkajit.codegen.machine import Machine
from alkajit.codegen.schedule import Region, schedule
from alkajit.ir import Kind, Op, Program
from alkajit.ir.analysis.sensitivity import mark_approximations
from alkajit.ir.checkpoints import Phase, checkpoint
from alkajit.optimize.reroll.chains import sum_chains
from alkajit.optimize.reroll.loops import Run, with_loops
from alkajit.optimize.reroll.shapes import INVARIANT, StepReader
from .costs import LoopCosts
from .runs import MIN_ITERATIONS, find_runs, while_repetitive
from .steps import Cutter

# These bound the time to compile. A loop that needs another's result is found in a later round.
_MAX_ROUNDS = 4
_MAX_VISITS = 3  # of each node in a round, on average
_MAX_SUMS = 48  # in a round. Each may walk through all that its terms depend on.


def reroll(program: Program, machine: Machine) -> Program:
    for _ in range(_MAX_ROUNDS):
        if (costs := LoopCosts(program, machine)).length <= FIRST_LEVEL:
            break
        marked = mark_approximations(program)  # the analysis behind them would not see through tables
        if not (runs := _Search(marked, machine, costs).runs()):
            break
        program = checkpoint(with_loops(marked, runs, machine.places), Phase.HOISTED, "rerolling")
    return program


class _Search:
    """Seeks runs along each of a program's long chains."""

    def __init__(self, program: Program, machine: Machine, costs: LoopCosts) -> None:
        self._program, self._arrays, self._costs = program, machine.arrays, costs
        scalars = {at for at in program.positions(Op.INPUT) if program.nodes[at].number in machine.places}
        self._reader = StepReader(program, scalars, is_optimised=True)
        self._downstream: set[int] = set()  # the nodes that may depend on a run that was chosen

    def runs(self) -> list[Run]:
        program, cutter, found = self._program, Cutter(self._program), list[Run]()
        sums = sorted(sum_chains(program, 2 * MIN_ITERATIONS), key=len, reverse=True)
        path = cutter.critical_path()
        # A path that is hardly longer than a sum runs along it.
        is_iteration = len(path) >= max(MIN_ITERATIONS, 2 * len(sums[0]) if sums else 0)
        if is_iteration and (runs := self._runs_at(cutter, cutter.times(path))):
            return runs
        seen, visits_left, sums_left = set[int](), _MAX_VISITS * len(program.nodes), _MAX_SUMS
        for chain in sums:
            if chain[-1] not in seen and visits_left > 0 and sums_left:
                times = cutter.times(chain)
                found += self._runs_at(cutter, times)
                seen.update(times)
                visits_left, sums_left = visits_left - len(times), sums_left - 1
        return found

    def _runs_at(self, cutter: Cutter, times: dict[int, int]) -> list[Run]:
        cuts = cutter.cut(times, self._costs.max_live)
        steps = while_repetitive(self._reader.read(*cuts, functools.partial(cutter.origin, times=times)))
        if runs := [run for run in find_runs(steps) if self._costs.pays(run) and self._fits_one_loop(run)]:
            self._downstream.update(times)
        return runs

    def _fits_one_loop(self, run: Run) -> bool:
        """Whether the loop would carry reals of one kind, and take no work out from behind a branch.

        Nor may it take in work that is hoisted, or depend on a loop that might in turn depend on it.
        """
        nodes, regions = self._program.nodes, self._regions
        written = {slot for step in run.steps for slot, _ in step.writes}
        carried = (at for step in run.steps for slot, at in (*step.reads, *step.writes) if slot in written)
        places = {regions[at] for step in run.steps for _, at in step.writes}
        if len(places) != 1 or {nodes[at].kind for at in carried} not in ({Kind.REAL}, {Kind.DOUBLE}):
            return False
        place = places.pop()
        invariants = {node.number for shape in run.shapes for node in shape.nodes if node.op is INVARIANT}
        for region in {regions[at] for at in invariants if nodes[at].args}:
            if region.is_worth_a_branch and region.around(place) is not region:
                return False  # the value would be hoisted out of the loop, and so out of the branch
        return all(
            at not in self._downstream and (regions[at].loop is place.loop or nodes[at].op is Op.NEG)
            for step in run.steps
            for at in step.positions
        )

    @functools.cached_property
    def _regions(self) -> dict[int, Region]:
        levels = {number: int(number in self._arrays) for number in self._program.inputs}
        scheduled = schedule(self._program, levels, 2)
        regions = {region for level in scheduled.levels for region in scheduled.within(level)}
        return {position: region for region in regions for position in region.nodes}
