"""Prepares a program for a GPU: the passes of every target, and then recomputing, where that pays."""

from collections.abc import Set
from typing import Any

import numpy as np

from alkajit.codegen.ordering.recomputing import Offer, recompute
from alkajit.codegen.ordering.steps import MAX_NODES
from alkajit.codegen.preparation import Machine, prepare
from alkajit.ir import Program
from .floor import floor_of, has_fast_float64, typical_card

# The live values, for each register, that fit the registers, and that fit them and shared memory.
_IN_REGISTERS, _ON_CHIP = 0.75, 1.4


def prepare_for_gpu(program: Program, dtype: np.dtype[Any], arrays: Set[int], capability: int) -> Program:
    program = prepare(program, machine := Machine.gpu(dtype, arrays))
    if len(program.nodes) > MAX_NODES:  # too long to recompute in, and even its offers are slow to price
        return program
    return recompute(program, arrays, _offers(program, machine, capability))


def _offers(program: Program, machine: Machine, capability: int) -> list[Offer]:
    """Price a register in operations. A spill to local memory costs dozens, and one to shared memory two."""
    in_registers, on_chip, dtype = (
        _IN_REGISTERS * machine.registers,
        _ON_CHIP * machine.registers,
        machine.dtype,
    )
    if program.max_live_values <= in_registers or (dtype.itemsize == 8 and not has_fast_float64(capability)):
        return []
    nbytes = dtype.itemsize * (len(machine.arrays) + len(program.outputs))
    floor = floor_of(program, dtype, nbytes, capability, typical_card(capability))
    # Where memory is the limit, arithmetic is free, and shared memory is better spent on fetching ahead.
    few = in_registers if floor.memory > floor.arithmetic else on_chip
    return [Offer(1, few), Offer(3, few), Offer(8, on_chip)]
