"""Reads pieces of a program as steps, and finds their shapes: what is left without constants and scalars.

Values pass from one step to a later one in numbered slots, as they will between a loop's iterations. A shape
is canonical: it depends neither on the order of the nodes or of commuting operands, nor on a sign that a
constant factor can take.
"""

import heapq
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from alkajit.ir import Kind, Node, Op, Program
from alkajit.ir.program import new_node
from alkajit.optimize.rewriting import post_order

_MAX_USES = 4  # a value with more is computed once, before the loop, and not by each step that needs it
_MAX_ADDED = 64  # the nodes that a step may so take in
_MAX_NODES = 1000  # of a step. A loop over longer ones would not fit the instruction cache either.
_PRODUCTS = (Op.MUL, Op.MULADD, Op.FMA, Op.DIV)  # a sign may move between their first two operands
_REALS = (Kind.REAL, Kind.DOUBLE)

# The leaves of a shape, beside constants and scalars, whose CONST and INPUT nodes have no payload there.
SLOT = Op.CARRIED  # its payload is the slot's number
INVARIANT = Op.RESULT  # its payload is the position of a node of the program


@dataclass(frozen=True, eq=False)
class Shape:
    """A step's code. There is one object for each shape."""

    nodes: tuple[Node, ...]
    writes: tuple[tuple[int, int], ...]  # each slot that it sets, and the index of the node that goes there


class Step(NamedTuple):
    """A piece of a program that could be a loop's iteration, or a part of one."""

    shape: Shape | None  # None if no loop can hold it
    entries: Sequence[Node] = ()  # for the shape's constants and scalars, in order
    positions: Sequence[int] = ()  # of the nodes that it computes
    reads: Sequence[tuple[int, int]] = ()  # each slot that it reads, and the position of the value there
    writes: Sequence[tuple[int, int]] = ()


class StepReader:
    """Reads the steps of one program.

    `scalars` holds the positions of the inputs that a table may hold. Once a program `is_optimised`, a
    library call's constant operand stays in the shape, since the code for the call may depend on it.
    """

    def __init__(self, program: Program, scalars: Container[int] = (), is_optimised: bool = False) -> None:
        self._nodes, self._uses = program.nodes, program.use_counts
        self._scalars, self._is_optimised = scalars, is_optimised
        self._forms: dict[object, tuple[Shape, list[tuple[int, bool]]]] = {}  # by the code as it is written
        self._canonical = _Canonicalizer()

    def read(
        self,
        groups: Sequence[Sequence[int]],
        exits: Sequence[Sequence[int]],
        dying: Sequence[Sequence[int]] | None = None,
        origin: Callable[[int], int] | None = None,
    ) -> Iterator[Step]:
        """Read consecutive steps, given each one's nodes in order, and those that are used after it.

        `dying` lists the earlier steps' values that each uses last. By default those are all of them.
        A value takes the slot of its `origin` if that is free, so that a sum stays in one slot.
        """
        slots, free, count = dict[int, int](), list[int](), 0
        for group, results, dead in zip(groups, exits, dying or [(), *exits], strict=False):
            freed, writes, others = {at: slots[at] for at in dead}, [], []
            is_short = len(group) <= _MAX_NODES
            for position in results:
                if origin and is_short and (source := origin(position)) in freed:
                    writes.append((freed.pop(source), position))
                else:
                    others.append(position)
            for slot in freed.values():
                heapq.heappush(free, slot)
            for position in others:
                writes.append((heapq.heappop(free) if free else (count := count + 1), position))
            yield self._step(group, slots, writes) if is_short else Step(None)
            for slot, position in writes:
                slots[position] = slot

    def _step(self, group: Sequence[int], slots: dict[int, int], writes: list[tuple[int, int]]) -> Step:
        nodes, uses, scalars, const = self._nodes, self._uses, self._scalars, Op.CONST
        positions, found = list(group), set(group)
        for position in positions:  # which grows by the operands that few others need
            if not nodes[position].op.spec.is_function or len(positions) > len(group) + _MAX_ADDED:
                return Step(None)
            if nodes[position].op is Op.NEG and uses[position] > _MAX_USES:
                continue  # its operand is needed as often
            for arg in nodes[position].args:
                is_new = arg not in found and arg not in slots and (op := nodes[arg].op).spec.is_function
                if is_new and (uses[arg] <= _MAX_USES or op is Op.NEG):
                    found.add(arg)
                    positions.append(arg)
        positions.sort()
        code, entries, reads = list[tuple[Any, ...]](), list[Node](), list[tuple[int, int]]()
        indices: dict[int, int] = {}
        for position in positions:
            op, args, value, kind = nodes[position]
            operands = []
            for arg in args:
                if (index := indices.get(arg)) is None:
                    index, leaf = len(code), nodes[arg]
                    if arg in slots:
                        indices[arg] = index
                        reads.append((slots[arg], arg))
                        code.append((SLOT, (), slots[arg], leaf.kind))
                    elif arg in scalars or (leaf.op is const and self._is_entry(leaf, op)):
                        entries.append(leaf)  # for each use, as two that are equal are often so by chance
                        code.append((leaf.op, (), None, leaf.kind))
                    else:
                        code.append((INVARIANT, (), arg, leaf.kind))
                operands.append(index)
            indices[position] = len(code)
            code.append((op, tuple(operands), value, kind))
        key = tuple(code), tuple(sorted([(slot, indices[at]) for slot, at in writes]))
        if (form := self._forms.get(key)) is None:
            form = self._forms[key] = self._canonical.form(list(map(new_node, code)), key[1])
        entries = [negated(entries[at]) if is_negated else entries[at] for at, is_negated in form[1]]
        return Step(form[0], entries, positions, reads, writes)

    def _is_entry(self, constant: Node, user: Op) -> bool:
        value: Any = constant.value  # zero is left out, since no constant is -0.0
        return constant.kind in _REALS and value.mantissa and not (self._is_optimised and user.spec.is_call)


def negated(constant: Node) -> Node:
    value: Any = constant.value
    return constant._replace(value=value._replace(negative=1 - value.negative))


class _Canonicalizer:
    """Brings the code of steps into the form that all those of one shape share."""

    def __init__(self) -> None:
        self._ranks: dict[object, int] = {}  # numbers the expression trees, whatever their signs
        self._shapes: dict[object, Shape] = {}

    def form(
        self, code: Sequence[Node], writes: Sequence[tuple[int, int]]
    ) -> tuple[Shape, list[tuple[int, bool]]]:
        """Return the shape, and for each of its entries which of the code's it is, and whether negated."""
        signed, operands = self._sorted_operands(code)
        results = [signed[index] for _, index in writes]
        order = post_order([index for index, _ in results], lambda at: [index for index, _ in operands[at]])
        flips = _move_signs(code, order, operands, results)
        nodes, placed = list[Node](), dict[tuple[int, bool], int]()

        def place(operand: tuple[int, bool]) -> int:
            if operand not in placed:
                placed[operand] = len(nodes)
                nodes.append(Node(Op.NEG, (placed[operand[0], False],), None, code[operand[0]].kind))
            return placed[operand]

        for index in order:
            args = tuple(map(place, operands[index]))
            placed[index, False] = len(nodes)
            nodes.append(code[index]._replace(args=args))
        new_writes = tuple((slot, place(result)) for (slot, _), result in zip(writes, results, strict=True))
        shape = self._shapes.setdefault((*nodes, new_writes), Shape(tuple(nodes), new_writes))
        leaves = (index for index, node in enumerate(code) if node.op in (Op.CONST, Op.INPUT))
        numbers = {index: number for number, index in enumerate(leaves)}
        return shape, [(numbers[index], flips.get(index, False)) for index in order if index in numbers]

    def _sorted_operands(
        self, code: Sequence[Node]
    ) -> tuple[list[tuple[int, bool]], list[list[tuple[int, bool]]]]:
        """Express each node, and its operands in canonical order, as a node other than NEG and a sign."""
        signed, operands, ranks = list[tuple[int, bool]](), list[list[tuple[int, bool]]](), list[int]()
        for index, (op, args, value, kind) in enumerate(code):
            own = [signed[arg] for arg in args]
            if op.spec.commutative or (op in _PRODUCTS and op is not Op.DIV):
                own[:2] = sorted(own[:2], key=lambda operand: (ranks[operand[0]], operand[1]))
            signed.append((own[0][0], not own[0][1]) if op is Op.NEG else (index, False))
            operands.append(own)
            tree = op, value, kind, *(ranks[operand] for operand, _ in own)
            ranks.append(self._ranks.setdefault(tree, len(self._ranks)))
        return signed, operands


def _move_signs(
    code: Sequence[Node],
    order: Sequence[int],
    operands: list[list[tuple[int, bool]]],
    results: Sequence[tuple[int, bool]],
) -> dict[int, bool]:
    """Move signs towards the constants, in `operands`. Return whether each node is now its own negative."""
    takes_signs: set[int] = set()  # the constants, and the products that have one as a factor
    for index in order:
        op, factors = code[index].op, (operand for operand, _ in operands[index])
        if op is Op.CONST or (op in (Op.MUL, Op.DIV) and not takes_signs.isdisjoint(factors)):
            takes_signs.add(index)
    flips = {index: False for index, _ in results}
    for index in reversed(order):  # a node's last user decides
        own = operands[index]
        if code[index].op in _PRODUCTS:
            sign = own[0][1] ^ own[1][1] ^ flips.get(index, False)
            is_open = [at in takes_signs and at not in flips for at, _ in own[:2]]
            taker = int(is_open[1] and not is_open[0])
            for side, (operand, _) in enumerate(own[:2]):
                flip = flips.setdefault(operand, is_open[side] and side == taker and sign)
                own[side], sign = (operand, False), sign ^ flip
            own[0] = own[0][0], sign
        for place in range(2 if code[index].op in _PRODUCTS else 0, len(own)):
            operand, sign = own[place]
            own[place] = operand, sign ^ flips.setdefault(operand, sign and operand in takes_signs)
    return flips
