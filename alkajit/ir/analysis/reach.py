"""The walk over a graph whose nodes are numbers."""

from collections.abc import Callable, Iterable


def reached(roots: Iterable[int], following: Callable[[int], Iterable[int]]) -> set[int]:
    """The roots too."""
    found, pending = set(), list(roots)
    while pending:
        if (position := pending.pop()) not in found:
            found.add(position)
            pending += following(position)
    return found
