"""The limit on the size of an expression."""

from collections.abc import Iterable
from typing import Any, NoReturn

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
            if (operations := operations + max(len(parts) - 1, 1)) > MOST_OPERATIONS:
                _refuse()
            pending += parts


class BoundedBuilder(Builder):
    """For what is short as written and long as a program, such as a product of large matrices."""

    def _intern(self, node: Node) -> int:
        if (position := super()._intern(node)) > _NODES_PER_OPERATION * MOST_OPERATIONS:
            _refuse()
        return position


def _refuse() -> NoReturn:
    raise UnsupportedError(
        f"the expression has over {MOST_OPERATIONS:,} operations, which is the limit",
        "Compile its outputs as several functions, or write its long sums as Sum.",
    )
