"""Judges whether a loop would beat the straight code of a run."""

from collections import Counter

from alkajit.codegen.code_size import FIRST_LEVEL, GPU_CACHE, CodeSize
from alkajit.codegen.machine import Machine
from alkajit.ir import Op, Program
from alkajit.optimize.reroll.loops import Run
from alkajit.optimize.reroll.shapes import INVARIANT

_MIN_SAVED = 500  # instructions
_MIN_SHRINKAGE = 4
_SLOWDOWN = 1.125  # of straight code that overflows the instruction cache, and loads its constants anew
# The values that a loop may carry or read. On a GPU, more leave too few threads to hide its loads' latency.
_MAX_LIVE_ON_GPU, _MAX_LIVE_PER_CPU_REGISTER = 16, 2
_GPU_LOAD = {4: 8, 8: 6}  # by the size of a float: the instructions that run in the time of one table load


class LoopCosts:
    """The cost model for one program on one target. Its unit is an instruction."""

    def __init__(self, program: Program, machine: Machine) -> None:
        self._program, self._machine, self._size = program, machine, CodeSize.of(program, machine.dtype)
        self.length = self._size(program.nodes)
        self.max_live = _MAX_LIVE_ON_GPU if machine.is_gpu else _MAX_LIVE_PER_CPU_REGISTER * machine.registers

    def pays(self, run: Run) -> bool:
        """Whether the loop is much shorter than the run, and no slower."""
        shapes, size, count = run.shapes, self._size, len(run.steps) // run.period
        invariants = {node for shape in shapes for node in shape.nodes if node.op is INVARIANT}
        if len(invariants) + len({slot for shape in shapes for slot, _ in shape.writes}) > self.max_live:
            return False
        code, replaced = sum(size(shape.nodes) for shape in shapes), self._replaced(run)
        length = replaced + size(entry for step in run.steps for entry in step.entries)
        if length < max(_MIN_SHRINKAGE * code, code + _MIN_SAVED):
            return False
        work = sum(size(node for node in shape.nodes if node.args) for shape in shapes)  # of an iteration
        if not self._machine.is_gpu:  # which loads its constants in straight code too
            return count * work <= _SLOWDOWN * replaced
        if length < FIRST_LEVEL:  # many short loops ran slower than straight code
            return False
        columns = {column for phase in range(run.period) for column in run.columns(phase)}
        loaded = [column[0] for column in columns if len(set(column)) > 1]
        work += len(loaded) - size(loaded)  # a load takes the place of the instructions that make an entry
        is_load_bound = count * len(loaded) * _GPU_LOAD[self._machine.dtype.itemsize] > length
        return not is_load_bound and count * work <= (_SLOWDOWN if self.length > GPU_CACHE else 1) * replaced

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
