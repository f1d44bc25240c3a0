"""Makes the divisions, roots and library functions of a long kernel call one shared copy of each.

Each is 10 to 100 instructions where it is inlined. A call is a few, but also runs a few more.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from alkajit.codegen.body import PAIRED
from alkajit.codegen.code_size import GPU_CACHE, CodeSize
from alkajit.codegen.llvm.operators import Lowering, Number
from alkajit.codegen.llvm.values import Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.schedule import Schedule
from alkajit.codegen.target_hooks import TargetHooks, emit_operation
from alkajit.ir import Constant, Op, Program

_MIN_CALLS = 4
# In instructions. A call of a long function runs faster than its copy, once a kernel overflows the cache.
# One of a short function is a fifth slower, so it is only for a kernel that would take too long to compile.
_LONG, _SHORT, _MAX_INLINED = 35, 12, 40_000
_CALL = 4


def shared_lowerings(
    program: Program,
    schedule: Schedule,
    dtype: np.dtype[Any],
    hooks: TargetHooks,
    inline: Mapping[int, Lowering],
    has_few_threads: bool = False,
) -> dict[int, Lowering]:
    """Choose the nodes that call a shared copy, given each one's `inline` lowering if it has one.

    A kernel that `has_few_threads` waits out each miss of the cache, so it shares all it can to fit there.
    """
    nodes, size = program.nodes, CodeSize.of(program, dtype)
    if (length := size(nodes)) <= GPU_CACHE:
        return {}
    regions = (region for level in schedule.levels for region in schedule.within(level))
    in_loops = {at for region in regions if region.loop not in schedule.levels for at in region.nodes}
    kept = in_loops if size(map(nodes.__getitem__, in_loops)) <= GPU_CACHE else set()
    functions = program.positions(Op.DIV, Op.SQRT, *(op for op in program.by_op if op.spec.libm_name))
    shortest = length - size(map(nodes.__getitem__, functions)) + _CALL * len(functions)
    shares_all = length > _MAX_INLINED or (has_few_threads and shortest <= GPU_CACHE)
    least, alike = _SHORT if shares_all else _LONG, defaultdict(list)
    for position in functions:
        op, args, _, kind = nodes[position]
        dividend, divisor = (nodes[arg].constant for arg in args) if op is Op.DIV else (None, None)
        if position not in kept and size([nodes[position]]) >= least and not divisor:
            op = Op.SIN if op in PAIRED else op  # one lowering gives both
            alike[op, inline.get(position), dividend == Constant.of(1), kind].append(position)
    chosen: dict[int, Lowering] = {}
    for (op, lowering, is_reciprocal, _), positions in alike.items():
        if len(positions) >= _MIN_CALLS:
            chosen |= dict.fromkeys(positions, functools.partial(_call, op, lowering, is_reciprocal, hooks))
    return chosen


def _call(
    op: Op, lowering: Lowering | None, is_reciprocal: bool, hooks: TargetHooks, *operands: Number
) -> Number:
    """Call the shared function. That for reciprocals knows its dividend, which makes it shorter."""

    def write(writer: FunctionWriter, *parameters: Value) -> Value:
        values = [operands[0].value] * is_reciprocal + list(parameters)
        if lowering:
            return lowering(*(Number(writer, value) for value in values)).value
        return emit_operation(writer, op, values, values[0].type, hooks)

    first, arguments = operands[0], (operand.value for operand in operands[is_reciprocal:])
    key = op, lowering, is_reciprocal
    return first.of(first.writer.call_helper(key, op.name.lower(), "noinline", write, *arguments))
