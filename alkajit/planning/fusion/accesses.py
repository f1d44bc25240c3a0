"""The memory that a recorded call reads and writes, in a form that can be compared with other calls'."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from alkajit.ir import Kind, Op, Program
from alkajit.ir.routine import Element, Result
from alkajit.planning.aliasing import may_share_memory
from alkajit.planning.call_plan import CallPlan, Regime
from alkajit.planning.operands import Operand, View
from alkajit.runtime.layout import Described, Strided, broadcast_stride, span
from alkajit.runtime.target import LaunchArgs


class Access(NamedTuple):
    """An array at an address. In two equal ones, every point has the same elements."""

    address: int
    view: View  # with every axis of the call's shape, and a stride of 0 where it does not move

    @classmethod
    def of(cls, address: int, view: View, shape: tuple[int, ...]) -> "Access":
        return cls(address, _broadcast(view, shape))

    @classmethod
    def whole(cls, address: int, array: Strided) -> "Access":
        """An access in which any point may reach any element, as in a table."""
        return cls(address, View(0, array.dtype, (), (), tuple(zip(array.shape, array.strides, strict=True))))

    def may_overlap(self, other: "Access") -> bool:
        (array, low, high), (other_array, other_low, other_high) = _reach(self.view), _reach(other.view)
        offset = other.address - self.address
        if high <= offset + other_low or offset + other_high <= low:
            return False
        return may_share_memory(other_array, array, offset)


class Store(NamedTuple):
    """The store of one entry of a result."""

    access: Access
    element: Element
    outputs: range  # of the program: two for a complex number

    @property
    def parts(self) -> list[Access]:
        """For each output, the access by which a later call would read it."""
        address, view = self.access
        if self.element is not Element.COMPLEX:
            return [self.access]
        view = view._replace(dtype=np.finfo(view.dtype).dtype)
        return [Access(address, view), Access(address + view.dtype.itemsize, view)]


class Input(NamedTuple):
    """An input of a call's main program."""

    number: int
    kind: Kind
    operand: Operand
    access: Access | None  # None for a scalar, and for the output of a prologue


class CallAccesses:
    """A call, with what its kernels read and write. They must be able to store straight into `results`.

    `args` are its launch arguments, with the results' addresses. `host_reads` are the arrays from which the
    host reads scalars.
    """

    def __init__(
        self,
        plan: CallPlan,
        regime: Regime,
        args: LaunchArgs,
        results: Sequence[Strided],
        host_reads: Sequence[Access] = (),
    ) -> None:
        self.plan, self.args = plan, args
        self.programs, self.reduction = programs, _ = plan.for_regime(regime)
        self.inputs = self._inputs(programs.main.program)
        hoisted = (one for prologue in programs.on_target for one in self._inputs(prologue.hashed.program))
        # What is read before the main kernel, so that no call that is fused with this one may write it.
        self.early_reads = [*host_reads, *(one.access for one in hoisted if one.access)]
        placed = list(zip(args[len(plan.views) :], results, strict=True))
        self.reduced = [Access.whole(*pair) for pair in placed] if plan.reduction else []
        self.stores = [] if plan.reduction else _stores(plan.specialization.routine.results, placed)

    def differs_only_in_scalars(self, other: "CallAccesses") -> bool:
        mine, theirs = (
            (call.programs, call.inputs, call.early_reads, call.reduced, call.stores)
            for call in (self, other)
        )
        return mine == theirs

    def _inputs(self, program: Program) -> list[Input]:
        inputs = []
        for node in program.nodes:
            if node.op is Op.INPUT:
                operand, access = self.programs.operands[node.number], None
                if operand.view and operand.arg_index < len(self.plan.views):
                    access = Access.of(operand.read(self.args), operand.view, self.plan.shape)
                inputs.append(Input(node.number, node.kind, operand, access))
        return inputs


def _stores(results: Sequence[Result], placed: Sequence[tuple[int, Strided]]) -> list[Store]:
    stores, start = [], 0
    for result, (address, array) in zip(results, placed, strict=True):
        rank, parts = len(result.shape), 2 if result.element is Element.COMPLEX else 1
        view = View(0, array.dtype, array.shape[rank:], array.strides[rank:], ())
        for index in itertools.product(*map(range, result.shape)):
            offset = sum(map(math.prod, zip(index, array.strides, strict=False)))
            access = Access.of(address + offset, view, view.shape)
            stores.append(Store(access, result.element, range(start, start := start + parts)))
    return stores


@functools.lru_cache(maxsize=256)
def _broadcast(view: View, shape: tuple[int, ...]) -> View:
    strides = tuple(broadcast_stride(view, axis) for axis in range(-len(shape), 0))
    return View(0, view.dtype, shape, strides, view.indexed_axes)


@functools.lru_cache(maxsize=256)
def _reach(view: View) -> tuple[Described, int, int]:
    return view.whole, *span(view.whole)
