"""Judges whether a loop would beat the straight code of a run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from alkajit.codegen.code_size import GPU_CACHE, CodeSize
from alkajit.codegen.schedule import BRANCH_COST
from alkajit.ir import Node, Op, Program
from alkajit.optimize.reroll.loops import Run
from alkajit.optimize.reroll.shapes import INVARIANT, Step

_MIN_SAVED = 500  # instructions
_MIN_SHRINKAGE = 4
_SLOWDOWN = 1.125  # of straight code that overflows the instruction cache, and loads its constants anew
# On a CPU and on a GPU: the values that a loop may carry or read. More are spilled in each iteration, or
# leave too few threads to hide the latency of its loads.
_MAX_LIVE = 96, 16
_TEST = 8, 2  # for a shape, with its branch. A CPU may mispredict that.
_GPU_LOAD = {4: 8, 8: 6}  # by the size of a float: the instructions that run in the time of one table load


class LoopCosts:
    """The cost model for one program on one target. Its unit is an instruction."""

    def __init__(self, program: Program, dtype: np.dtype[Any], is_gpu: bool) -> None:
        self._program, self._size = program, CodeSize.of(program, dtype)
        self.length = self._size(program.nodes)
        self.max_live, self._test = _MAX_LIVE[is_gpu], _TEST[is_gpu]
        self._slowdown = 1 if is_gpu and self.length <= GPU_CACHE else _SLOWDOWN
        self._load = _GPU_LOAD[dtype.itemsize] * is_gpu  # a CPU loads constants in straight code too

    def pays(self, run: Run) -> bool:
        """Whether the loop is much shorter than the run, and no slower."""
        code = work = loads = 0
        live: set[object] = set()
        for steps in run.phases:
            cases = Counter(step.shape for step in steps if step.shape).most_common()
            waiting, most_tables = len(steps), 0  # `waiting` counts the steps that no earlier case has taken
            for number, (shape, count) in enumerate(cases):
                operations = [node for node in shape.nodes if node.args]
                has_branch = sum(node.op.spec.cost for node in operations) > BRANCH_COST
                work += self._size(operations) * (count if has_branch else len(steps))
                work += waiting * (self._test + len(shape.writes)) * (number < len(cases) - 1)
                if self._load:  # a load takes the place of the instructions that make an entry
                    varying = _varying_entries([step for step in steps if step.shape is shape])
                    work += count * (len(varying) - self._size(varying))
                    most_tables = max(most_tables, len(varying))
                code, waiting = code + self._size(shape.nodes), waiting - count
                live.update([node for node in shape.nodes if node.op is INVARIANT], dict(shape.writes))
            loads += len(steps) * (most_tables + (len(cases) > 1))
        if len(live) > self.max_live:
            return False
        replaced = self._replaced(run)
        length = replaced + self._size(entry for step in run.steps for entry in step.entries)
        is_short = length >= max(_MIN_SHRINKAGE * code, code + _MIN_SAVED)
        return is_short and work <= self._slowdown * replaced and loads * self._load <= length

    def _replaced(self, run: Run) -> int:
        """The size of the run's operations, less those that something else still needs."""
        nodes, uses = self._program.nodes, self._program.use_counts
        written = {position for step in run.steps for _, position in step.writes}
        replaced, lost = [], Counter[int]()
        for position in sorted({position for step in run.steps for position in step.positions}, reverse=True):
            if position in written or lost[position] == uses[position] or nodes[position].op is Op.NEG:
                replaced.append(nodes[position])
                for arg in nodes[position].args:
                    lost[arg] += 1
        return self._size(replaced)


def _varying_entries(alike: Sequence[Step]) -> list[Node]:
    """One entry of each table that steps of one shape need."""
    columns = set(zip(*(step.entries for step in alike), strict=True))
    return [column[0] for column in columns if len(set(column)) > 1]
