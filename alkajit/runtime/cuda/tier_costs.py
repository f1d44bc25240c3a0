"""Estimates what compiling and interpreting a program cost on a GPU."""

import math

from alkajit.codegen.abi import Signature
from alkajit.ir import Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.loops import loops_of
from alkajit.runtime.target import TierCosts
from alkajit.runtime.workers.costs import shared_seconds

# All are in seconds, as measured with an H200. An expansion counts as one node for each unit of its cost.
_COMPILE, _COMPILE_PER_NODE, _COMPILE_PER_EXPANDED_NODE = 0.07, 0.15e-3, 0.8e-3
_COMPILE_PER_SQUARED_NODE = 2.5e-8  # ptxas is superlinear
# A longer kernel is cut into parts, which this process writes and workers compile.
_MAX_NODES_IN_FUNCTION, _WRITE_PER_NODE, _COMPILE_PER_NODE_OF_PART = 25_000, 0.025e-3, 0.2e-3
_LOAD = 1e-3
_TAPE_PER_NODE, _TAPE_PER_EXPANDED_NODE = 4e-6, 20e-6
# What one multiprocessor's interpreter takes beyond a compiled kernel, for one point.
_LAG_PER_NODE = 300e-12
_LAG_PER_COST_WITH_LOOPS = 100e-12  # which a `LoopEstimate` multiplies
_MIN_POINTS = 512  # of a multiprocessor: with fewer, a loop waits for the latency of each instruction
_OPERATIONS_PER_SECOND = 4e12  # roughly, between a desktop card in float64 and a server's


def arithmetic_seconds(program: Program, trip_count: float) -> float:
    """Estimate the time that one point's arithmetic adds to a kernel that fills the GPU."""
    return max(program.cost * trip_count, 1) / _OPERATIONS_PER_SECOND


def tier_costs(program: Program, signature: Signature, multiprocessors: int) -> TierCosts:
    nodes = len(program.nodes) + len(program.outputs)
    calls = [(op.spec.cost, len(found)) for op, found in program.by_op.items() if op.spec.expansion]
    expanded = sum([cost for cost, _ in calls])
    if nodes <= _MAX_NODES_IN_FUNCTION:
        compile = (_COMPILE_PER_NODE + _COMPILE_PER_SQUARED_NODE * nodes) * nodes
    else:
        compile = _WRITE_PER_NODE * nodes + shared_seconds(_COMPILE_PER_NODE_OF_PART * nodes)
    lag = _LAG_PER_NODE * (nodes + sum([cost * count for cost, count in calls]))
    if program.counters:
        lag = max(lag, _LAG_PER_COST_WITH_LOOPS * program.cost)
    tape, min_points = _TAPE_PER_NODE * nodes + _TAPE_PER_EXPANDED_NODE * expanded, 0
    if program.counters and not program.has_many_formulas and not signature.reduction:
        min_points = _MIN_POINTS * multiprocessors
        if _has_loop_of_unknown_length(program, signature):  # a launch cannot change its tier halfway
            tape = math.inf
    return TierCosts(
        _COMPILE + compile + _COMPILE_PER_EXPANDED_NODE * expanded,
        _LOAD,
        tape,
        lag / multiprocessors,
        min_points,
    )


def _has_loop_of_unknown_length(program: Program, signature: Signature) -> bool:
    """Whether a loop's trip count depends on an array, which the host cannot read."""
    is_array = dict(zip(program.inputs, map(bool, signature.operands), strict=True))
    masks = dependences(program, is_array.__getitem__, 1)
    return any(masks[loop.trip_count] & 1 for loop in loops_of(program).values())
