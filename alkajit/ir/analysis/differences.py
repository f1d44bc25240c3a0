"""Finds the differences f(a) - f(x) of two terms that differ only in their inputs.

Such a difference is 0 where x equals a only if both terms are computed in the same steps.
"""

from collections.abc import Container, Sequence, Set

from alkajit.ir import Constant, Node, Op, Program
from alkajit.ir.constants import MAX_DEGREE
from alkajit.ir.program import AddFlag, once_per_program
from .dependence import dependences
from .reach import needed_by, reached

MAX_TERMS_WITH_PAIR = 3  # terms of a sum in which more products may follow the pair
_PRODUCTS = frozenset({Op.NEG, Op.MUL, Op.DIV, Op.CONVERT})
_INPUT, _NEG, _CONVERT = Op.INPUT, Op.NEG, Op.CONVERT
_INPUT_SHAPE = 0
_DIFFERENCE = AddFlag.DIFFERENCE


@once_per_program
def difference_operands(program: Program) -> Sequence[tuple[int, int]]:
    """Find each f(a) - f(x), whose sides differ only in their inputs. Return both sides' positions."""
    nodes, additions = program.nodes, program.positions(Op.ADD)
    for position in additions:
        left, right = nodes[position].args
        if _unsigned_op(nodes, left) is _unsigned_op(nodes, right) is not _INPUT:
            break
    else:
        return []
    uses = program.use_counts
    shapes, is_negated = _shapes(nodes[: additions[-1]])
    found: dict[int, tuple[int, int]] = {}  # by the position of their sum
    chains: dict[int, tuple[int, int, bool]] = {}  # sums that a pair opens: start, length, has products
    for position in additions:
        left, right = args = nodes[position].args
        if (left in chains or right in chains) and not nodes[position].is_fusible:
            for before, term in (args, args[::-1]):
                if uses[before] == 1 and before in chains:
                    start, length, has_product = chains[before]
                    size = nodes[term].args[0] if nodes[term].op is _NEG else term
                    chains[position] = start, length + 1, has_product or _is_product(program, size)
                    if length >= MAX_TERMS_WITH_PAIR and chains[position][2]:
                        found.pop(start, None)  # it only opens a long sum of products
        subtracts = is_negated[left] != is_negated[right] or nodes[position].value is _DIFFERENCE
        if subtracts and shapes[left] == shapes[right] != _INPUT_SHAPE and not nodes[position].is_fusible:
            found[position], chains[position] = (left, right), (position, 2, False)
    return list(found.values())


def _unsigned_op(nodes: Sequence[Node], position: int) -> Op:
    """The operation that decides a node's shape."""
    while (op := nodes[position].op) is _NEG or op is _CONVERT:
        position = nodes[position].args[0]
    return op


def _shapes(nodes: Sequence[Node]) -> tuple[list[int], list[bool]]:
    """Number the nodes alike if they differ only in their inputs and signs. Also tell which are negated."""
    numbers: dict[object, int] = {(_INPUT,): _INPUT_SHAPE}
    shapes: list[int] = []
    is_negated: list[bool] = []
    key: tuple[object, ...]
    for node in nodes:
        op, args = node.op, node.args
        if len(args) == 2:
            left, right = shapes[args[0]], shapes[args[1]]
            key = (op, right, left) if left > right and op.spec.commutative else (op, left, right)
            is_negated.append(op in _PRODUCTS and is_negated[args[0]] != is_negated[args[1]])
        elif op is _NEG or op is _CONVERT:
            shapes.append(shapes[args[0]])
            is_negated.append(is_negated[args[0]] != (op is _NEG))
            continue
        elif isinstance(value := node.value, Constant):
            key = value[1:]  # without its sign
            is_negated.append(bool(value.negative))
        else:
            key = (op, *map(shapes.__getitem__, args)) if args else (op,)
            is_negated.append(False)
        shapes.append(numbers.setdefault(key, len(numbers)))
    return shapes, is_negated


@once_per_program
def inside_factors(program: Program) -> Set[int]:
    """The factors that only one side of a difference f(a) - f(x) has, and the nodes that they depend on.

    A complex difference counts whole, since its signs may not show which of its factors are shared.
    """
    nodes, factors = program.nodes, set[int]()
    if not (pairs := difference_operands(program)):
        return factors
    for pair in pairs:
        left, right = (
            reached([term], lambda at: nodes[at].args if _is_product(program, at) else ()) for term in pair
        )
        factors.update([position for position in left ^ right if not _is_product(program, position)])
    marked, found = (at for at in program.positions(Op.ADD) if nodes[at].value is _DIFFERENCE), set(pairs)
    return needed_by(program, factors.union(at for at in marked if nodes[at].args in found))


def beside_scalars(program: Program, scalars: Container[int]) -> list[tuple[int, int]]:
    """The differences f(a) - f(x) where a is all scalars and x is not, as the positions of f(a) and f(x)."""
    if not (found := difference_operands(program)):
        return []
    varies = dependences(program, lambda number: number not in scalars, 1)
    pairs = (sorted(pair, key=varies.__getitem__) for pair in found)
    return [(first, second) for first, second in pairs if varies[second] and not varies[first]]


def _is_product(program: Program, position: int) -> bool:
    """Whether a node is a product, or a power that becomes one. Any other power is a call."""
    node = program.nodes[position]
    if node.op is Op.POW and (exponent := program.nodes[node.args[1]].constant) is not None:
        return (2 * float(exponent)).is_integer() and abs(float(exponent)) <= MAX_DEGREE
    return node.op in _PRODUCTS
