"""Prepares a program for a GPU: the passes of every target, and then recomputing, where that pays."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from alkajit.codegen.machine import Machine
from alkajit.codegen.ordering.recomputing import Offer, recompute
from alkajit.codegen.ordering.steps import MAX_NODES
from alkajit.codegen.preparation import prepare
from alkajit.ir import Program
from .architectures import BY_CAPABILITY, typical_card
from .floor import floor_of

# The live values to aim for, for each register: where memory is the limit, and otherwise. The second fit the
# registers and shared memory. With fewer than the first, no inputs would be fetched ahead, which is slower.
_IF_MEMORY_BOUND, _ON_CHIP = 1.0, 1.4


def prepare_for_gpu(
    program: Program, dtype: np.dtype[Any], arrays: Set[int], places: Mapping[int, int], capability: int
) -> Program:
    program = prepare(program, machine := Machine.gpu(dtype, arrays, places))
    if len(program.nodes) > MAX_NODES:  # too long to recompute in, and even its offers are slow to price
        return program
    return recompute(program, arrays, _offers(program, machine, capability))


def _offers(program: Program, machine: Machine, capability: int) -> list[Offer]:
    """Price a register in operations. A spill to local memory costs dozens, and one to shared memory two."""
    dtype, few, on_chip = machine.dtype, _IF_MEMORY_BOUND * machine.registers, _ON_CHIP * machine.registers
    is_slow = dtype.itemsize == 8 and not BY_CAPABILITY[capability].has_fast_float64
    if program.max_live_values <= few or is_slow:
        return []
    nbytes = dtype.itemsize * (len(machine.arrays) + len(program.outputs))
    floor = floor_of(program, dtype, nbytes, capability, typical_card(capability))
    # Where memory is the limit, float64's pipe is idle. In float32 each instruction still counts.
    if floor.memory <= floor.arithmetic or dtype.itemsize < 8:
        few = on_chip
    return [Offer(1, few), Offer(3, few), Offer(8, on_chip)]
