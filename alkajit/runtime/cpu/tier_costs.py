"""Estimates what compiling and interpreting a program cost on the CPU."""

from alkajit.codegen.abi import ReductionStrategy, Signature, Spacing
from alkajit.codegen.cpu.host import Host
from alkajit.codegen.versions import EXPANDED
from alkajit.ir import Op, Program
from alkajit.runtime.target import TierCosts
from alkajit.runtime.workers.costs import shared_seconds
from alkajit.support.cores import usable_threads

_CONST, _LOOKUP, _NEXT, _NONE = Op.CONST, Op.LOOKUP, Spacing.NEXT, Spacing.NONE  # slow to look up
# All are in seconds. An expansion counts as one node for each unit of its cost.
_COMPILE, _COMPILE_PER_NODE, _COMPILE_PER_ARRAY, _COMPILE_PER_EXPANSION = 15e-3, 0.12e-3, 0.8e-3, 10e-3
_SCALAR_COMPILE, _SCALAR_COMPILE_PER_NODE = 5e-3, 0.08e-3
_MAX_NODES_IN_FUNCTION = 7000  # about: a longer kernel is cut into parts, which workers compile
_WRITE_PER_NODE = 0.025e-3  # the share of a compile that stays in this process
_COMPILE_OF_REDUCING = 25e-3
_COMPILE_PER_REDUCED_FORMULA = 2.5e-3  # of many, since each small group is a kernel of its own
_LOAD = 2e-3
_TAPE_PER_NODE, _TAPE_PER_SCHEDULED_NODE = 1.5e-6, 7e-6
_TAPE_PER_EXPANSION = 5e-3  # at least, to import and build it, which a cached kernel saves
# What the interpreter takes beyond a compiled kernel.
_LAG_PER_REGISTER = 1e-9  # for each instruction, which loads and stores the processor's vector registers
_LAG_PER_SCALAR = 2e-9
_LAG_PER_GATHER = 1e-9  # of a point, for an array that is strided or of another dtype, or a look-up
_LAG_PER_REDUCED_OUTPUT = 1e-9  # which goes through scratch memory
_LAG_OF_SHORT_ROWS = 10e-9  # since each grid row is a block of its own


def tier_costs(program: Program, signature: Signature, host: Host) -> TierCosts:
    """Estimate the costs for a kernel of vectors. Work that is long enough to matter is shared by threads."""
    nodes, expansions, tape, instructions = _measure(program)
    dtype, arrays, outputs = signature.dtype, signature.arrays, len(program.outputs)
    compile = _COMPILE + _compile_nodes(nodes, _COMPILE_PER_NODE) + _COMPILE_PER_EXPANSION * expansions
    compile += _COMPILE_PER_ARRAY * (len(arrays) + len(signature.results))
    gathers = 0 if program.counters else len(program.by_op.get(_LOOKUP, ()))
    for array in arrays:
        gathers += array.spacing is not _NONE and (array.spacing is not _NEXT or array.dtype != dtype)
    lag = (instructions + outputs) * _LAG_PER_REGISTER * dtype.itemsize / host.vector_bytes
    lag += gathers * _LAG_PER_GATHER
    if reduction := signature.reduction:
        compile += _COMPILE_OF_REDUCING + _COMPILE_PER_REDUCED_FORMULA * outputs * program.has_many_formulas
        lag += _LAG_PER_REDUCED_OUTPUT * outputs
        lag += _LAG_OF_SHORT_ROWS * (reduction.strategy is ReductionStrategy.THREAD_PER_ROW)
    return TierCosts(compile, _LOAD, tape, lag / usable_threads())


def scalar_tier_costs(program: Program) -> TierCosts:
    nodes, expansions, tape, instructions = _measure(program)
    compile = _SCALAR_COMPILE + _compile_nodes(nodes, _SCALAR_COMPILE_PER_NODE)
    compile += _COMPILE_PER_EXPANSION * expansions
    return TierCosts(compile, _LOAD, tape, instructions * _LAG_PER_SCALAR)


def _compile_nodes(nodes: int, per_node: float) -> float:
    if nodes <= _MAX_NODES_IN_FUNCTION:
        return per_node * nodes
    return _WRITE_PER_NODE * nodes + shared_seconds((per_node - _WRITE_PER_NODE) * nodes)


def _measure(program: Program) -> tuple[int, int, float, float]:
    """Give the nodes to compile, the distinct expansions, the seconds to tape, and a point's instructions.

    The instructions are in the units that a `LoopEstimate` multiplies.
    """
    by_op, nodes, expansions = program.by_op, len(program.nodes), EXPANDED.intersection(program.by_op)
    tape = nodes * (_TAPE_PER_SCHEDULED_NODE if program.counters else _TAPE_PER_NODE)
    instructions: float = nodes - len(by_op.get(_CONST, ()))
    for op in expansions:
        nodes, instructions = nodes + op.spec.cost, instructions + op.spec.cost * len(by_op[op])
    if program.counters and Op.INT_DIV in by_op:  # the factor for sums in blocks takes the LOOPs' cost away
        instructions *= program.cost / (program.cost - Op.LOOP.spec.cost * len(program.counters))
    return nodes, len(expansions), tape + _TAPE_PER_EXPANSION * len(expansions), instructions
