"""What a multiprocessor holds for each of its threads, and how its speed falls when they are few."""

from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.code_size import GPU_CACHE
from alkajit.codegen.gpu.architectures import BY_CAPABILITY, Card

_DRIVER_BYTES = 16  # of shared memory for each thread: CUDA takes 1 KiB for a block, which may be of 64
_REGISTER_FILE = 2**16
_REGISTERS = 255 - 19  # less those for addresses, constants and conditions
INSTRUCTIONS_PER_ACCESS = 4  # to an array, with its address
# The rest were measured on an H100 and an H200.
_CYCLES_IF_CACHED, _CYCLES_IF_FETCHED = 3.5, 6  # for each instruction of a warp that runs alone
_BYTES_FOR_HALF_RATE = 4096  # in flight from memory to one multiprocessor


class Block(NamedTuple):
    """A kernel's block, and what the code around its points takes of a multiprocessor."""

    capability: int
    threads: int
    shared_bytes: int = 0
    values: int = 0  # that each thread holds in registers


def values_in_registers(dtype: np.dtype[Any]) -> int:
    return _REGISTERS * 4 // dtype.itemsize


def shared_bytes(capability: int, threads: int) -> int:
    """Return the shared memory that each thread may have, for so many to run on a multiprocessor."""
    return 1024 * BY_CAPABILITY[capability].shared_kib // threads - _DRIVER_BYTES


def resident_threads(capability: int, registers: int, thread_shared_bytes: int) -> int:
    """Count the threads that a multiprocessor runs at once, if each takes so much, in blocks of 128."""
    most = min(_REGISTER_FILE // (registers + -registers % 8), BY_CAPABILITY[capability].max_threads)
    fitting = (n for n in range(128, most + 1, 128) if thread_shared_bytes <= shared_bytes(capability, n))
    return max(fitting, default=128)


def latency_of(instructions: int, threads: int, card: Card) -> float:
    """Estimate the seconds for each point if a multiprocessor's threads are too few to fill its pipes."""
    cycles = _CYCLES_IF_CACHED if instructions <= GPU_CACHE else _CYCLES_IF_FETCHED
    return instructions * cycles / (threads * card.multiprocessors * card.clock_rate)


def memory_slowdown(bytes_in_flight: int) -> float:
    """Estimate how many times longer than at the copy rate a multiprocessor's loads take."""
    return 1 + _BYTES_FOR_HALF_RATE / bytes_in_flight
