"""One graph that holds a formula and all the forms that are tried for it. A form is a position in it."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from alkajit.ir import Builder, Constant, Kind, Node, Op, Program, Term

_ODD = (Op.MUL, Op.DIV, Op.SIN, Op.TAN, Op.SINH, Op.TANH)  # in each operand


def weight(op: Op) -> float:
    """What an operation adds to the size of a form. A call costs more time, and is harder to read."""
    return max(math.cbrt(op.spec.cost), 0.25)


class Pool(Builder):
    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.n_inputs = n_inputs

    def term(self, position: int) -> Term:
        return Term(self, position)

    def take(self, program: Program, inputs: Mapping[int, int]) -> int:
        """The program's output, with `inputs` in place of its own."""
        moved: list[int] = []
        for node in program.nodes:
            if node.op is Op.INPUT:
                moved.append(inputs[node.number])
            else:
                moved.append(self._plain(node, [moved[arg] for arg in node.args]))
        return moved[program.outputs[0]]

    def parts(self, roots: Iterable[int], leaves: Iterable[int] = ()) -> list[int]:
        """What the roots need, themselves included, operands first. It stops at the `leaves`."""
        found, pending = set(leaves), list(roots)
        while pending:
            if (position := pending.pop()) not in found:
                found.add(position)
                pending += self[position].args
        return sorted(found)

    def program(self, *roots: int, hides: Callable[[Constant], bool] = lambda _: False) -> Program:
        """Its nodes are `parts(roots)`, in order. Hidden constants are inputs, which `copy` turns back."""
        numbers = {position: number for number, position in enumerate(self.parts(roots))}
        nodes = []
        for position in numbers:
            node = self[position]
            if node.constant is not None and hides(node.constant):
                node = Node(Op.INPUT, (), self.n_inputs + position)
            nodes.append(node._replace(args=tuple(map(numbers.__getitem__, node.args))))
        return Program(tuple(nodes), tuple(map(numbers.__getitem__, roots)), self.n_inputs, frozenset())

    def copy(self, node: Node, args: Sequence[int]) -> int:
        is_hidden = node.op is Op.INPUT and node.number >= self.n_inputs
        return node.number - self.n_inputs if is_hidden else super().copy(node, args)

    def replaced(self, root: int, replacements: Mapping[int, int]) -> int:
        moved = dict(replacements)
        for position in self.parts([root], replacements):
            if position not in moved:
                moved[position] = self.copy(self[position], [moved[arg] for arg in self[position].args])
        return moved[root]

    def with_signs_outside(self, root: int) -> int:
        """The same bits, with the signs of factors taken out to where they can cancel."""
        sizes: dict[int, int] = {}
        negated: set[int] = set()

        def signed(position: int) -> int:
            return self.apply(Op.NEG, sizes[position]) if position in negated else sizes[position]

        for position in self.parts([root]):
            op, args, *_ = node = self[position]
            flips = sum(arg in negated for arg in args)
            if op is Op.NEG:
                sizes[position], is_negated = sizes[args[0]], not flips
            elif node.constant is not None and node.constant.negative:
                sizes[position], is_negated = self.apply(Op.NEG, position), True
            elif op in _ODD or (op is Op.ADD and flips == 2):
                sizes[position] = self.apply(op, *map(sizes.__getitem__, args))
                is_negated = op is Op.ADD or flips == 1
            else:
                sizes[position], is_negated = self.copy(node, list(map(signed, args))), False
            if is_negated:
                negated.add(position)
        return signed(root)

    def with_plain_conditions(self, root: int) -> int:
        """The same values, with each choice that a condition depends on made before that condition."""
        while nested := self._nested_choice(root):
            outer, condition = nested
            sides = [self.replaced(outer, {condition: self.constant(holds, Kind.BOOL)}) for holds in (1, 0)]
            root = self.replaced(root, {outer: self.apply(Op.SELECT, condition, *sides)})
        return root

    def _nested_choice(self, root: int) -> tuple[int, int] | None:
        """The first select whose condition depends on another select, and that one's condition."""
        inner: dict[int, int] = {}  # by position: the condition of a select that it is, or depends on
        for position in self.parts([root]):
            op, args, *_ = self[position]
            if op is Op.SELECT and args[0] in inner:
                return position, inner[args[0]]
            if op is Op.SELECT:
                inner[position] = args[0]
            elif found := [inner[arg] for arg in args if arg in inner]:
                inner[position] = found[0]
        return None

    def size(self, root: int) -> float:
        return sum(weight(self[position].op) for position in self.parts([root]))

    def where(self, conditions: Sequence[Term], form: Term, otherwise: Term) -> Term:
        return functools.reduce(operator.and_, conditions).choose(form, otherwise) if conditions else form

    def _plain(self, node: Node, args: list[int]) -> int:
        """Without what the frontend adds to pass NaN on, and to mend the libraries' gamma."""
        if node.op is Op.IS_NUMBER:
            return self.constant(1, node.kind)
        is_gamma = node.op is Op.SELECT and self[args[2]].op is Op.GAMMA
        if is_gamma and args[1] == (self.term(args[2]) + 0.5).apply(Op.FLOOR).position:
            return args[2]
        return self.copy(node, args)
