"""Reachability in a graph."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reached(roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> set[T]:
    """The nodes that can be reached from the roots, including the roots."""
    found, pending = set(), list(roots)
    while pending:
        if (position := pending.pop()) not in found:
            found.add(position)
            pending += successors(position)
    return found
