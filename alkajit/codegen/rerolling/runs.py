"""Finds the runs of steps that a loop can hold."""

from collections.abc import Iterable, Iterator, Sequence

from alkajit.optimize.reroll.loops import Run
from alkajit.optimize.reroll.shapes import Shape, Step

MIN_ITERATIONS = 8
_MAX_PERIOD = 64
_MAX_SHAPES, _STEPS_PER_FURTHER_SHAPE = 64, 8  # past these, too little repeats to be worth reading on


def while_repetitive(steps: Iterable[Step]) -> list[Step]:
    """Take steps until too many of them have new shapes."""
    taken, shapes = [], set()
    for step in steps:
        taken.append(step)
        shapes.add(step.shape)
        if len(shapes) > _MAX_SHAPES + len(taken) // _STEPS_PER_FURTHER_SHAPE:
            break
    return taken


def find_runs(steps: Sequence[Step]) -> Iterator[Run]:
    """Find the runs of steps whose shapes recur with a period."""
    shapes, start = [step.shape for step in steps], 0
    while start < len(steps):
        period, length = _repetition(shapes, start)
        if period:
            yield Run(steps[start : start + length], period)
        start += length


def _repetition(shapes: Sequence[Shape | None], start: int) -> tuple[int, int]:
    """The period and the length of the longest repetition that begins here, or (0, 1) if none does."""
    best, first = (0, 1), shapes[start]
    for period in range(1, min(_MAX_PERIOD, (len(shapes) - start) // MIN_ITERATIONS) + 1):
        is_multiple = best[0] and period % best[0] == 0 and period <= best[1]  # and so no better
        if shapes[start + period] is first and not is_multiple:
            end = start + period
            while end < len(shapes) and shapes[end] and shapes[end] is shapes[end - period]:
                end += 1
            if (count := (end - start) // period) >= MIN_ITERATIONS and count * period > best[1]:
                best = period, count * period
    return best
