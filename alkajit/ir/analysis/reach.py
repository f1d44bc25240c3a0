"""Reachability in a graph whose nodes are numbers."""

from collections.abc import Callable, Iterable


def reached(roots: Iterable[int], successors: Callable[[int], Iterable[int]]) -> set[int]:
    """The nodes that can be reached from the roots, including the roots."""
    found, pending = set(), list(roots)
    while pending:
        if (position := pending.pop()) not in found:
            found.add(position)
            pending += successors(position)
    return found
