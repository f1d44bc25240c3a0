"""Binds a reduction: the kernel that suits its geometry, and those that merge its segments."""

import functools
from collections.abc import Callable, Sequence

from alkajit.codegen.abi import ArgumentPacker, ReductionStrategy, ReductionType, Signature
from alkajit.codegen.reduction import Fused
from alkajit.planning.operands import Operand, View, reader
from alkajit.planning.reduction_plan import ReductionPlan
from alkajit.planning.signature import describe
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.cpu.target import CpuTarget
from alkajit.runtime.layout import Layout
from alkajit.runtime.queues import Queue
from alkajit.runtime.target import Geometry, LaunchArgs, ReductionKernel, Run, Target
from .launch import NO_WORK, Bound, Launch

# A GPU's interpreter gives a block of threads to each row of each formula, which a short row cannot fill.
_SHORT_ROW, _FEW_POINTS = 1024, 2**16
_MIN_FORMULAS_IN_SHORT_ROWS, _MIN_FORMULAS_IN_LONG_ROWS = 4096, 768

# Takes the addresses of the results, of the accumulators to merge and of those to store (or 0), and a queue.
Merge = Callable[[Sequence[int], int, int, Queue], None]


def bind_reduction(target: Target, plan: ReductionPlan, first_result: int) -> Bound:
    """Bind a reduction's kernel and any merge kernels. Result addresses start at `args[first_result]`."""
    if not plan.axes.count or not plan.job.distinct.outputs:
        return NO_WORK
    kept, reduced, geometry = plan.layouts()
    signature, packer = _describe(target, plan, geometry, kept, reduced, plan.operands)
    bind = functools.partial(_bind, target, plan, geometry, signature, packer, plan.operands, first_result)
    if not plan.job.has_many_formulas or isinstance(target, CpuTarget):
        tiered = plan.specialization.reduction_kernel(target, plan.job, plan.main, signature)
        return Launch(tiered, bind, geometry.rows * geometry.length)
    # A GPU's interpreter adds in another order than its compiled kernels, so it cannot switch to them.
    if _suits_gpu_interpreter(len(plan.job.distinct.outputs), geometry) and (
        kernel := plan.specialization.formulas_kernel(target, plan.job, plan.main, signature)
    ):
        return Bound(bind(kernel))
    return bind_reduction(target, plan.for_compiler(), first_result)


def _suits_gpu_interpreter(formulas: int, geometry: Geometry) -> bool:
    """Whether a compiled kernel would be little faster, or would take minutes to compile."""
    if geometry.rows * max(geometry.length, _SHORT_ROW) <= _FEW_POINTS:
        return True
    return formulas >= (
        _MIN_FORMULAS_IN_SHORT_ROWS if geometry.length < _SHORT_ROW else _MIN_FORMULAS_IN_LONG_ROWS
    )


def bind_fused_reduction(
    target: Target,
    plan: ReductionPlan,
    joined: HashedProgram,
    operands: Sequence[Operand],
    outs: Sequence[View],
    calls: int,
) -> Run | None:
    """Bind a reduction with the `calls` before it, which store `outs`. None if it should stay apart.

    The launch arguments are those of `operands`, the addresses of the results, and those of `outs`.
    """
    # The reduction's own work decides its partition, which may be far too coarse for the calls' loops.
    if len(joined.program.counters) > len(plan.job.program.counters) or plan.job.has_many_formulas:
        return None
    kept, reduced, geometry = plan.layouts()
    alone, _ = _describe(target, plan, geometry, kept, reduced, plan.operands)
    layouts = plan.layouts_of([*(operand.view for operand in operands if operand.view), *outs])
    assert alone.reduction
    # Where axes do not merge as before, a CPU's vectors would hold other points.
    if alone.reduction.pairing or [layout.extents for layout in layouts] != [kept.extents, reduced.extents]:
        return None
    signature, packer = _describe(target, plan, geometry, *layouts, operands, outs)
    job = plan.job._replace(fused=Fused(joined.program, joined.digest, signature))
    if not target.gains_from_fusing(job, geometry, alone, calls):
        return None
    kernel = target.compile_reduction(job, plan.main.digest, alone)
    return _bind(target, plan, geometry, signature, packer, operands, len(operands), kernel)


def _describe(
    target: Target,
    plan: ReductionPlan,
    geometry: Geometry,
    kept: Layout,
    reduced: Layout,
    operands: Sequence[Operand],
    outs: Sequence[View] = (),
) -> tuple[Signature, ArgumentPacker]:
    job = plan.job
    strategy, is_kept_last = target.strategy(job, geometry)
    pairing = geometry.pairs.pairing if geometry.pairs and strategy is ReductionStrategy.ALL_PAIRS else None
    outer, inner = (reduced, kept) if is_kept_last else (kept, reduced)
    layout, outer_rank = outer.joined(inner), len(outer.extents)
    if pairing:
        layout, outer_rank = layout.moving(pairing.axis, -1), outer_rank - pairing.is_reduced
    kind = ReductionType(
        job.name, strategy, outer_rank, pairing, bool(job.varying_inputs), (), job.has_many_outputs
    )
    return describe(operands, layout, plan.specialization.routine.results, job.dtype, kind, outs)


def _bind(
    target: Target,
    plan: ReductionPlan,
    geometry: Geometry,
    signature: Signature,
    packer: ArgumentPacker,
    operands: Sequence[Operand],
    first_result: int,
    kernel: ReductionKernel,
) -> Run:
    assert signature.reduction
    read_operands, axes, is_partial, count = (
        reader(operands),
        plan.axes,
        plan.is_partial,
        len(signature.results),
    )
    end = first_result + count + len(signature.strided_results)
    reduce, segments, partition = kernel(packer, geometry)
    pairs = geometry.pairs if signature.reduction.pairing else None
    merge, scratch_bytes = None, 0
    sizes = axes.count, pairs.length if pairs else axes.length, segments, *partition
    per_row = segments * pairs.width if pairs and pairs.pairing.is_reduced else segments
    if per_row > 1 or plan.kept_order or signature.reduction.strategy is ReductionStrategy.WARP_TRANSPOSED:
        merge, scratch_bytes = bind_merge(target, plan, axes.count, per_row, is_partial, plan.kept_order)

    def run(args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
        values = read_operands(args)
        addresses = [0] * count if is_partial else args[first_result:end]
        accumulators = args[first_result] if is_partial else 0
        if not merge:
            reduce([*values, *addresses, 0, 0, accumulators, *sizes], queue, trip_count)
            return
        _owner, partials = target.scratch(scratch_bytes, queue)
        reduce([*values, *addresses, 0, 0, partials, *sizes], queue, trip_count)
        merge(addresses[:count], partials, accumulators, queue)

    return run


def bind_merge(
    target: Target,
    plan: ReductionPlan,
    rows: int,
    count: int,
    is_partial: bool,
    kept_order: tuple[int, ...] = (),
) -> tuple[Merge, int]:
    """Bind the merge of `count` accumulators for each of `rows`, and return the bytes of scratch it needs.

    A GPU merges very many in steps, and stores each step's accumulators behind those of the step before.
    Rows that come in a `kept_order` of the axes are put in C order by the first step.
    """
    step, segments = _bind_merge_step(target, plan, rows, count, True, kept_order)
    nbytes = count * plan.accumulators(rows).nbytes
    if segments == 1:
        last = step if is_partial else _bind_merge_step(target, plan, rows, count, False, kept_order)[0]
        return last, nbytes
    rest, further_bytes = bind_merge(target, plan, rows, segments, is_partial)

    def merge(results: Sequence[int], partials: int, accumulators: int, queue: Queue) -> None:
        step(results, partials, partials + nbytes, queue)
        rest(results, partials + nbytes, accumulators, queue)

    return merge, nbytes + further_bytes


def _bind_merge_step(
    target: Target, plan: ReductionPlan, rows: int, count: int, is_partial: bool, kept_order: tuple[int, ...]
) -> tuple[Merge, int]:
    """Bind one merging kernel, and give the number of accumulators that it leaves for each row."""
    job, kind = plan.job, ReductionType(plan.job.name, ReductionStrategy.MERGE, 1, kept_order=kept_order)
    signature = Signature(job.dtype, 1 + len(kept_order), (), plan.specialization.routine.results, kind)
    items = rows * len(job.distinct.outputs if is_partial else job.distinct.of_entries)
    geometry = Geometry(items, count, rows, count, rows > 1, may_be_cut=is_partial)
    kernel = plan.specialization.merge_kernel(target, job, signature)
    extents = [items, *(plan.axes.shape[place] for place in kept_order)]
    run, segments, partition = kernel(ArgumentPacker(signature, extents, [], []), geometry)

    def merge(results: Sequence[int], partials: int, accumulators: int, queue: Queue) -> None:
        run([*results, partials, count, accumulators, rows, plan.axes.length, segments, *partition], queue)

    return merge, segments
