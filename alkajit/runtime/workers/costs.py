"""Estimates how many workers a compile repays, and how long it then takes."""

import math

from alkajit.support.cores import usable_threads

_WORKER_SECONDS = 0.2  # what another worker must save to be worth its start and its memory


def worthwhile_workers(seconds: float) -> int:
    """The workers for so much work. With n of them, one more saves about seconds / n**2."""
    return max(2, math.ceil(math.sqrt(seconds / _WORKER_SECONDS)))


def shared_seconds(seconds: float) -> float:
    """The time in which workers do so much work."""
    return _WORKER_SECONDS + seconds / min(usable_threads(), worthwhile_workers(seconds))
