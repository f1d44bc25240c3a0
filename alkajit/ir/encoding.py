"""Programs as bytes, for the caches. Only the same compiler reads them back."""

import marshal
from typing import Any

from .constants import Constant
from .ops import Kind, Op
from .program import Node, Program

_MARSHAL_VERSION = 2  # in later ones, the bytes depend on reference counts
_OPS, _KINDS = list(Op), list(Kind)
_OP_NUMBERS = {op: number for number, op in enumerate(_OPS)}


def encode(program: Program) -> bytes:
    """Equal programs give equal bytes."""
    rows = [
        (_OP_NUMBERS[node.op], node.args, _plain(node), _KINDS.index(node.kind)) for node in program.nodes
    ]
    nonnegative = sorted(program.nonnegative_inputs)
    fields = rows, program.outputs, program.n_inputs, nonnegative, program.is_approximate
    return marshal.dumps(fields, _MARSHAL_VERSION)


def decode(data: bytes) -> Program:
    rows, outputs, n_inputs, nonnegative, is_approximate = marshal.loads(data)
    nodes = (Node(_OPS[op], args, _restored(_OPS[op], value), _KINDS[kind]) for op, args, value, kind in rows)
    return Program(tuple(nodes), outputs, n_inputs, frozenset(nonnegative), is_approximate)


def _plain(node: Node) -> Any:
    # mpmath's mantissas may be gmpy's integers.
    if node.op is Op.CONSTANTS:
        return [tuple(map(int, entry)) for entry in node.entries]
    return node.value if node.constant is None else tuple(map(int, node.constant))


def _restored(op: Op, value: Any) -> Any:
    if op is Op.CONSTANTS:
        return tuple(map(Constant.of_fields, value))
    return Constant.of_fields(value) if op is Op.CONST else value
