"""Loads and computes the points of one GPU thread."""

import functools
from collections.abc import Callable, Sequence

from alkajit.codegen.abi import ArgumentReader, ArrayOperand, Signature
from alkajit.codegen.body import Read, Store
from alkajit.codegen.elements import convert
from alkajit.codegen.indexing.batches import has_stencil
from alkajit.codegen.llvm.values import Type, Value
from alkajit.codegen.lookups import Table
from alkajit.ir import Program
from .hooks import SPILLING_HOOKS
from .interleave import interleave, jammed_points, suits_interleaving
from .kernels import point_body
from .preloading import should_preload
from .preparation import prepare_for_gpu
from .speculation import emit_speculatively, suits_speculation
from .spilling.costs import Block
from .spilling.emission import Spiller
from .spilling.plan import plan_spills

MEMORY_BOUND_THREAD_COST = 400  # past it, arithmetic hides memory latency, and more code only compiles slower
_BYTES_IN_FLIGHT = 64  # per thread, to cover the latency of the fastest memory

Locate = Callable[[int, ArrayOperand], Value]  # maps an input's number and array to a point's address


def points_per_thread(
    program: Program, loaded_bytes: int, most: int, budget: int = MEMORY_BOUND_THREAD_COST
) -> int:
    """Choose how many points a thread computes: several if memory-bound, to keep loads in flight."""
    by_memory, cost = _BYTES_IN_FLIGHT // max(loaded_bytes, 1), program.cost + len(program.outputs)
    return max(1, min(by_memory, budget // max(cost, 1), most), 2 * suits_interleaving(program))


def varying_inputs(program: Program, signature: Signature) -> set[int]:
    """Return the numbers of the inputs that may differ among points."""
    operands = zip(program.inputs, signature.operands, strict=True)
    return {number for number, array in operands if array and not array.is_uniform}


class PointLoader:
    """Emits the loads and then the bodies for the points of one thread."""

    def __init__(self, args: ArgumentReader, program: Program, block: Block) -> None:
        self._new_body = functools.partial(point_body, args.writer, dtype=args.signature.dtype)
        self._args = args
        self._arrays = [number for number, array in args.operands.items() if array]
        self._varying = varying_inputs(program, args.signature)  # before scalars move into tables
        self._program = prepare_for_gpu(
            program, args.signature.dtype, set(self._arrays), args.scalar_places, block.capability
        )
        self.preloads = should_preload(self._program, self._arrays, args.signature)
        # Points that share their loops use no slots, and unused ones would only shrink the L1 cache.
        is_jammed = jammed_points(program, self._varying) > 1
        self.spills = None if is_jammed else plan_spills(self._program, args, block, self.preloads)
        self._spiller = self.spills and Spiller(args.writer, self._program, args.signature.dtype, self.spills)

    def at(self, coordinates: Sequence[Value]) -> Locate:
        """Return a callback that gives each array's address at the point with these coordinates."""
        return lambda _, array: self._args.element_address(array, coordinates)

    def load(self, locators: Sequence[Locate]) -> Callable[[Sequence[Store]], None]:
        """Emit all points' loads. Return a function that emits the rest, given a store callback for each."""
        program, points = self._program, len(locators)
        varying = self._varying
        uniform = set(program.inputs) - varying
        # Interleaved look-ups are all in flight before the first is used.
        if points > 1 and (
            suits_interleaving(program) or has_stencil(program) or jammed_points(program, varying) > 1
        ):
            body = self._new_body(interleave(program, varying, points), uniform={n * points for n in uniform})
            reads = list(map(self._reader, locators))
            return lambda stores: body.emit_level(
                lambda number: reads[number % points](number // points),
                lambda number, value: stores[number % points](number // points, value),
            )
        args, is_speculative = self._args, suits_speculation(program)
        reads = list(map(self._reader, locators))

        def compute(stores: Sequence[Store]) -> None:
            for locate, read, store in zip(locators, reads, stores, strict=True):
                if self._spiller:
                    address_of = functools.partial(self._address, locate)
                    body = self._new_body(program, uniform=uniform, hooks=SPILLING_HOOKS)
                    self._spiller.emit(body, read, address_of, store)
                elif is_speculative:
                    emit_speculatively(args.writer, program, args.signature.dtype, read, store)
                else:
                    self._new_body(program, uniform=uniform).emit_level(read, store)

        return compute

    def _address(self, locate: Locate, number: int) -> Value:
        return locate(number, self._args.array(number))

    def _reader(self, locate: Locate) -> Read:
        """Make the callback that reads one point's inputs.

        If `preloads`, all arrays are loaded now. If not, each is loaded at its first use, so no result may
        overlap an input.
        """
        args, is_lazy = self._args, not self.preloads

        @functools.cache
        def read(number: int) -> Value | Table:
            if not args.operands[number]:
                return args.scalar(number)
            array = args.array(number)
            address, dtype = locate(number, array), array.type.dtype
            if array.axes:
                return array.table_at(address)
            element = args.writer.load(Type.of(dtype), address, is_invariant=is_lazy)
            return convert(args.writer, element, dtype, args.precision(number))

        for number in () if is_lazy else self._arrays:
            read(number)
        return read
