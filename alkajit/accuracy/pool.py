"""The expression graph that holds a formula and its candidates: equivalents that may be more accurate."""

import functools
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from alkajit.ir import Builder, Constant, Kind, Node, Op, Program, Term
from alkajit.ir.analysis.reach import reached

_ODD = (Op.MUL, Op.DIV, Op.SIN, Op.TAN, Op.SINH, Op.TANH)  # in each operand


def weight(op: Op) -> float:
    """An operation's contribution to a candidate's size. Function calls count for more than arithmetic."""
    return max(math.cbrt(op.spec.cost), 0.25)  # a call is slower, and harder to read


class CandidatePool(Builder):
    """A builder shared by all candidates, each of which is identified by its root's position."""

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.n_inputs = n_inputs

    def term(self, position: int) -> Term:
        return Term(self, position)

    def add_program(self, program: Program, inputs: Mapping[int, int]) -> int:
        """Copy a program in, with its inputs mapped by `inputs`, and return the position of its output."""
        moved: list[int] = []
        for node in program.nodes:
            args = [moved[arg] for arg in node.args]
            moved.append(inputs[node.number] if node.op is Op.INPUT else self._copy_unpatched(node, args))
        return moved[program.outputs[0]]

    def subgraph(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The roots and all that they depend on, operands first. The walk stops before `known` nodes."""
        found = reached(roots, lambda position: () if position in known else self[position].args)
        return sorted(position for position in found if position not in known)

    def program(self, *roots: int, hides: Callable[[Constant], bool] = lambda _: False) -> Program:
        """Copy the roots' subgraph to a `Program`, with an input for each constant that passes `hides`."""
        numbers = {position: number for number, position in enumerate(self.subgraph(roots))}
        nodes = []
        for position in numbers:
            node = self[position]
            if node.constant is not None and hides(node.constant):
                node = Node(Op.INPUT, (), self.n_inputs + position)  # `copy` restores the constant
            nodes.append(node._replace(args=tuple(map(numbers.__getitem__, node.args))))
        return Program(tuple(nodes), tuple(map(numbers.__getitem__, roots)), self.n_inputs, frozenset())

    def copy(self, node: Node, args: Sequence[int]) -> int:
        is_hidden = node.op is Op.INPUT and node.number >= self.n_inputs
        return node.number - self.n_inputs if is_hidden else super().copy(node, args)

    def replaced(self, root: int, replacements: Mapping[int, int]) -> int:
        """Rebuild `root` with some nodes substituted."""
        moved = dict(replacements)
        for position in self.subgraph([root], replacements):
            moved[position] = self.copy(self[position], [moved[arg] for arg in self[position].args])
        return moved[root]

    def with_signs_outside(self, root: int) -> int:
        """Hoist negations out of products and odd functions, where they may cancel. This is exact."""
        unsigned: dict[int, int] = {}
        negated: set[int] = set()

        def signed(position: int) -> int:
            return self.apply(Op.NEG, unsigned[position]) if position in negated else unsigned[position]

        for position in self.subgraph([root]):
            op, args, *_ = node = self[position]
            flips = sum(arg in negated for arg in args)
            if op is Op.NEG:
                unsigned[position], is_negated = unsigned[args[0]], not flips
            elif node.constant is not None and node.constant.negative:
                unsigned[position], is_negated = self.apply(Op.NEG, position), True
            elif op in _ODD or (op is Op.ADD and flips == 2):
                unsigned[position] = self.apply(op, *map(unsigned.__getitem__, args))
                is_negated = op is Op.ADD or flips == 1
            else:
                unsigned[position], is_negated = self.copy(node, list(map(signed, args))), False
            if is_negated:
                negated.add(position)
        return signed(root)

    def with_plain_conditions(self, root: int) -> int:
        """Hoist selects out of the conditions of other selects in `root`, by Shannon expansion."""
        while nested := self._nested_select(root):
            outer, condition = nested
            sides = [self.replaced(outer, {condition: self.constant(holds, Kind.BOOL)}) for holds in (1, 0)]
            root = self.replaced(root, {outer: self.apply(Op.SELECT, condition, *sides)})
        return root

    def _nested_select(self, root: int) -> tuple[int, int] | None:
        """The first select whose condition depends on another select, and the inner select's condition."""
        inner: dict[int, int] = {}  # by position: the condition of a select that it is, or depends on
        for position in self.subgraph([root]):
            op, args, *_ = self[position]
            if op is Op.SELECT and args[0] in inner:
                return position, inner[args[0]]
            if op is Op.SELECT:
                inner[position] = args[0]
            elif found := [inner[arg] for arg in args if arg in inner]:
                inner[position] = found[0]
        return None

    def size(self, root: int) -> float:
        return sum(weight(self[position].op) for position in self.subgraph([root]))

    def where(self, conditions: Sequence[Term], value: Term, otherwise: Term) -> Term:
        return functools.reduce(operator.and_, conditions).choose(value, otherwise) if conditions else value

    def _copy_unpatched(self, node: Node, args: list[int]) -> int:
        """Copy a node without two fix-ups that lowering adds: NaN tests, and rounding gamma at integers."""
        if node.op is Op.IS_NUMBER:
            return self.constant(1, node.kind)
        is_gamma = node.op is Op.SELECT and self[args[2]].op is Op.GAMMA
        if is_gamma and args[1] == (self.term(args[2]) + 0.5).apply(Op.FLOOR).position:
            return args[2]
        return self.copy(node, args)
