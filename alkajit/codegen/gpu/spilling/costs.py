"""What a multiprocessor holds for each of its threads, and how its speed falls when they are few."""

from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.gpu.floor import Card

# A multiprocessor's shared memory in KiB, if not 100. sm_87 has more, but sm_88 runs its code too.
_SHARED_MEMORY = {75: 64, 80: 164, 90: 228, 100: 228, 103: 228, 110: 228}
_DRIVER_BYTES = 16  # of it for each thread: CUDA takes 1 KiB for a block, which may be of 64
_MAX_THREADS = {75: 1024, 80: 2048, 90: 2048, 100: 2048, 103: 2048}  # if not 1536
_REGISTER_FILE = 2**16
_REGISTERS = 255 - 19  # less those for addresses, constants and conditions
INSTRUCTIONS_PER_ACCESS = 4  # to an array, with its address
CACHED_INSTRUCTIONS = 8192  # 128 KiB of code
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
    return 1024 * _SHARED_MEMORY.get(capability, 100) // threads - _DRIVER_BYTES


def resident_threads(capability: int, registers: int, thread_shared_bytes: int) -> int:
    """Count the threads that a multiprocessor runs at once, if each takes so much, in blocks of 128."""
    most = min(_REGISTER_FILE // (registers + -registers % 8), _MAX_THREADS.get(capability, 1536))
    fitting = (n for n in range(128, most + 1, 128) if thread_shared_bytes <= shared_bytes(capability, n))
    return max(fitting, default=128)


def latency_of(instructions: int, threads: int, card: Card) -> float:
    """Estimate the seconds for each point if a multiprocessor's threads are too few to fill its pipes."""
    cycles = _CYCLES_IF_CACHED if instructions <= CACHED_INSTRUCTIONS else _CYCLES_IF_FETCHED
    return instructions * cycles / (threads * card.multiprocessors * card.clock_rate)


def memory_slowdown(bytes_in_flight: int) -> float:
    """Estimate how many times longer than at the copy rate a multiprocessor's loads take."""
    return 1 + _BYTES_FOR_HALF_RATE / bytes_in_flight
