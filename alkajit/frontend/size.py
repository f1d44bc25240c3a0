"""The limit on the size of an expression."""

from collections.abc import Iterable
from typing import Any

from ..errors import UnsupportedError
from ..ir import Builder, Node
from .structure import parts_of

MOST_OPERATIONS = 2_000_000
_NODES_PER_OPERATION = 2  # a constant may come with each


def check_size(roots: Iterable[Any]) -> None:
    """Counting is many times quicker than lowering."""
    seen: set[int] = set()
    pending, operations = list(roots), 0
    while pending:
        if id(expr := pending.pop()) not in seen and (parts := parts_of(expr)):
            seen.add(id(expr))
            check_count(operations := operations + max(len(parts) - 1, 1))
            pending += parts


class BoundedBuilder(Builder):
    """For what is short as written and long as a program, such as the inverse of a large matrix."""

    def _intern(self, node: Node) -> int:
        check_count((position := super()._intern(node)) // _NODES_PER_OPERATION)
        return position


def check_count(operations: int) -> None:
    if operations > MOST_OPERATIONS:
        raise UnsupportedError(
            f"the expression has over {MOST_OPERATIONS:,} operations, which is the limit",
            "Compile its outputs as several functions, or write its long sums as Sum.",
        )
