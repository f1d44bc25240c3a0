"""Cuts a program into steps along a chain of dependent nodes, so that what repeats falls into like steps.

Each link of the chain begins a step, with the nodes that it is the first to need. Whatever depends on those,
such as the terms of other sums, joins the earliest step that has all its operands. Steps are then merged
wherever more values would pass between them than do nearby.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from alkajit.ir import Op, Program
from alkajit.ir.analysis.reach import reached

_MAX_SPAN, _LINKS_PER_SPAN = 32, 8  # a value that links further apart need is computed before them all


class Cuts(NamedTuple):
    """Consecutive steps, as `StepReader.read` takes them."""

    groups: list[list[int]]
    exits: list[list[int]]
    dying: list[list[int]]


class Cutter:
    """Cuts one program along any of its chains."""

    def __init__(self, program: Program) -> None:
        self._nodes, self._outputs = program.nodes, set(program.outputs)
        self._users = users = [list[int]() for _ in program.nodes]
        self._depths = depths = list[int]()  # of the longest path to each node
        self._deepest = deepest = list[int]()  # the operand on that path
        for position, node in enumerate(program.nodes):
            depth = best = -1
            for arg in node.args:
                users[arg].append(position)
                if depths[arg] >= depth:
                    depth, best = depths[arg], arg
            depths.append(depth + 1)
            deepest.append(best)

    def critical_path(self) -> list[int]:
        """The longest chain, without its leaf. An unrolled iteration has no other that is long."""
        path = [max(self._outputs, key=self._depths.__getitem__)]
        while path[-1] >= 0:
            path.append(self._deepest[path[-1]])
        return path[-3::-1]

    def origin(self, position: int, times: dict[int, int]) -> int:
        """The value from before its step at which a node's longest path enters it."""
        time = times[position]
        while times.get(position) == time:
            position = self._deepest[position]
        return position

    def times(self, chain: Sequence[int]) -> dict[int, int]:
        """Map each node that belongs to a link, or depends on one that does, to that link's number."""
        nodes, span = self._nodes, _span(len(chain))
        needs = {link: (number, number) for number, link in enumerate(chain)}  # the first and the last
        links, times, pending = set(chain), dict[int, int](), [-link for link in reversed(chain)]
        while pending:
            first, last = needs[position := -heapq.heappop(pending)]
            node = nodes[position]
            if position in links or (last - first <= span and node.op is not Op.NEG):
                times[position] = last = first
            for arg in node.args if node.op.spec.is_function else ():
                if old := needs.get(arg):
                    needs[arg] = first if first < old[0] else old[0], last if last > old[1] else old[1]
                elif nodes[arg].args:
                    needs[arg] = first, last
                    heapq.heappush(pending, -arg)
        for position in sorted(reached(times, self._users.__getitem__) - times.keys()):
            times[position] = max([times.get(arg, 0) for arg in nodes[position].args])
        return times

    def cut(self, times: dict[int, int], max_live: int) -> Cuts:
        """Group nodes by their times, which this changes to the numbers of their steps."""
        count, users, time_of = max(times.values()) + 1, self._users, times.__getitem__
        ends, changes = dict[int, int](), [0] * (count + 1)
        for position, time in times.items():
            end = count if position in self._outputs else max(map(time_of, users[position]))
            if end > time:
                ends[position] = end
                changes[time] += 1
                changes[end] -= 1
        live, span = np.cumsum(changes[:count]), _span(count)  # after each time
        least = sliding_window_view(np.pad(live, span, "edge"), span + 1).min(axis=1)
        is_least = (live == least[span:]) | (live == least[:count])  # of those after it, or of those before
        numbers = [0, *np.cumsum(is_least & (live <= max_live))[:-1].tolist()]
        numbers.append(numbers[-1] + 1)  # where the outputs die
        groups, exits, dying = ([list[int]() for _ in range(numbers[-1] + 1)] for _ in range(3))
        for position in sorted(times):
            times[position] = number = numbers[times[position]]
            groups[number].append(position)
            if position in ends and (end := numbers[ends[position]]) > number:
                exits[number].append(position)
                dying[end].append(position)
        return Cuts(groups[:-1], exits, dying)


def _span(links: int) -> int:
    return min(_MAX_SPAN, links // _LINKS_PER_SPAN)
