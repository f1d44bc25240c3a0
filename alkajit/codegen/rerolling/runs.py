"""Finds the runs of steps that a loop can hold."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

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


def find_runs(steps: Sequence[Step], pays: Callable[[Run], bool]) -> Iterator[Run]:
    """Find the runs whose shapes recur with a period, and between them those of a few shapes in any order."""
    shapes, start, done = [step.shape for step in steps], 0, 0
    while start < len(steps):
        period, length = _repetition(shapes, start)
        if period and pays(run := Run(steps[start : start + length], period)):
            yield from filter(pays, _mixed_runs(steps[done:start]))
            yield run
            done = start + length
        start += length
    yield from filter(pays, _mixed_runs(steps[done:]))


def _repetition(shapes: Sequence[Shape | None], start: int) -> tuple[int, int]:
    """The period and the length of the longest repetition that begins here, or (0, 1) if none does."""
    best, first = (0, 1), shapes[start]
    for period in range(1, min(_MAX_PERIOD, (len(shapes) - start) // MIN_ITERATIONS) + 1):
        if shapes[start + period] is first and not (best[0] and period % best[0] == 0 and period <= best[1]):
            end = start + period
            while end < len(shapes) and shapes[end] and shapes[end] is shapes[end - period]:
                end += 1
            if (count := (end - start) // period) >= MIN_ITERATIONS and count * period > best[1]:
                best = period, count * period
    return best


def _mixed_runs(steps: Sequence[Step]) -> Iterator[Run]:
    counts = Counter(step.shape for step in steps)
    for is_common, group in itertools.groupby(
        steps, lambda step: bool(step.shape) and counts[step.shape] > 1
    ):
        if is_common and len(common := list(group)) >= MIN_ITERATIONS:
            yield Run(common)
