"""Packs an e-node into one word, its key: `op:8 | a:28 | b:28`. A symbol is an operator's or leaf's id.

A binary symbol is stored in `op`. The others are too many for 8 bits, so they are stored in `a`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

ID_BITS, OP_SHIFT = 28, 56
ID_MASK = 2**ID_BITS - 1  # class ids start at 1, so that zeroed memory means empty
LEAF, UNARY, PAIR = 0, 1, 2  # values of `op`. Those of binary symbols follow.
_FIRST_COMMUTATIVE, _FIRST_IN_A = 128, 256


def commutes(key: Any) -> Any:
    """Whether the key's operator is commutative. The key is a Python integer or a kernel's `Word`."""
    return key >> OP_SHIFT >= _FIRST_COMMUTATIVE


def symbol_mask(template: int) -> int:
    """Return the mask of the bits that identify the operator or leaf, in keys with this template."""
    return (1 << 64) - (1 << (OP_SHIFT if template >> OP_SHIFT >= PAIR else ID_BITS))


def fields(key: Any) -> tuple[Any, Any, Any]:
    """Split a key into its bit fields `op`, `a` and `b`. It may be a Python integer or a kernel's `Word`."""
    return key >> OP_SHIFT, key >> ID_BITS & ID_MASK, key & ID_MASK


def packed(template: int, children: Sequence[int]) -> int:
    """Build a key from a template and up to two children."""
    a, b = [0, 0, *children][-2:]
    return template | a << ID_BITS | b


def unpacked(key: int) -> tuple[int, tuple[int, ...]]:
    """Return a key's symbol and children."""
    op, a, b = fields(key)
    return (op, (a, b)) if op >= PAIR else (a, (b,) * op)


class SymbolTable:
    """Interns each operator or leaf (a "head") as an integer symbol and a template: its key without children.

    Only binary operators fit in `op`. Any other with several operands is unary, over a list of PAIR e-nodes.
    """

    def __init__(self, is_commutative: Callable[[Any], bool]) -> None:
        self._is_commutative = is_commutative
        self._templates: dict[tuple[Hashable, int], int] = {}
        self._free_ops = (  # by whether they commute
            list(range(_FIRST_COMMUTATIVE - 1, PAIR, -1)),
            list(range(_FIRST_IN_A - 1, _FIRST_COMMUTATIVE - 1, -1)),
        )
        self.heads: dict[int, tuple[Any, int]] = {}  # a head and its arity, by symbol
        self.symbol_count = _FIRST_IN_A

    def encode(self, head: Hashable, args: Sequence[T], add: Callable[[int, Sequence[T]], T]) -> T:
        """Encode a term as e-nodes, each created by `add` from a template and at most two children."""
        template = self._templates.get((head, len(args))) or self._new_template(head, len(args))
        if template >> OP_SHIFT == UNARY and len(args) > 1:
            chain = args[-1]
            for arg in args[-2::-1]:
                chain = add(PAIR << OP_SHIFT, (arg, chain))
            args = [chain]
        return add(template, args)

    def _new_template(self, head: Hashable, arity: int) -> int:
        if arity == 2 and (free := self._free_ops[self._is_commutative(head)]):
            template = (symbol := free.pop()) << OP_SHIFT
        else:
            template = min(arity, UNARY) << OP_SHIFT | (symbol := self.symbol_count) << ID_BITS
            self.symbol_count += 1
        self.heads[symbol], self._templates[head, arity] = (head, arity), template
        return template
