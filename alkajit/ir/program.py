"""Nodes, programs, and the builder that makes them."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from .constants import Constant, evaluate
from .ops import Kind, Op

# Past 2**this, exp and its like are left to the kernel, which sees infinity.
_MAX_FOLDED_MAGNITUDE = 1024
_SIMPLIFIABLE = frozenset({Op.SELECT, Op.NEG, Op.NOT, Op.AND, Op.OR})


class AddFlag(Enum):
    """An optional flag on an ADD node, like LLVM's fast-math flag `contract`."""

    FUSIBLE = 1  # in a complex product: unlike a difference that the user wrote, it may become a multiply-add

    __hash__ = object.__hash__  # as for `Op`


class MathFlag(Enum):
    """An optional flag on a function node other than ADD, like LLVM's fast-math flag `afn`."""

    APPROXIMATE = 1  # a target may take the hardware's approximation, whatever the rest of the program is

    __hash__ = object.__hash__  # as for `Op`


class DerivativeRule(NamedTuple):
    """The payload of a CUSTOM_DERIVATIVE: `function(*parameters, index, operands)` builds one partial.

    To be encoded, the function must be module-level, and the parameters plain data or such functions. It may
    use no terms but the operands that it is given, since differentiation rebuilds nodes.
    """

    function: Callable[..., Any]
    parameters: tuple[Any, ...]
    negated: tuple[int, ...]  # the indices of the operands that the function gets negated


class Node(NamedTuple):
    """One operation. `args` are the positions of its operands, and `value` is its payload, if it has one."""

    op: Op
    args: tuple[int, ...] = ()
    value: Constant | tuple[Constant, ...] | int | AddFlag | MathFlag | DerivativeRule | None = None
    kind: Kind = Kind.REAL

    def __str__(self) -> str:
        payload = self.value if self.constant is None else float(self.constant)
        words = [*(f"%{arg}" for arg in self.args), *([] if payload is None else [str(payload)])]
        return " ".join([self.op.name.lower(), *words])

    @property
    def is_fusible(self) -> bool:
        return self.value is AddFlag.FUSIBLE

    @property
    def constant(self) -> Constant | None:
        return self.value if isinstance(self.value, Constant) else None

    @property
    def entries(self) -> tuple[Any, ...]:
        assert self.op is Op.CONSTANTS
        assert isinstance(self.value, tuple)
        return self.value

    @property
    def number(self) -> int:
        """The number of an INPUT or a COUNTER, or the slot of a CARRIED or a RESULT."""
        assert isinstance(self.value, int)
        return self.value


@dataclasses.dataclass(frozen=True)
class Program:
    """The computation for one point, as a DAG. Every node is needed, and comes after its operands."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    n_inputs: int
    nonnegative_inputs: frozenset[int]  # by the user's promise
    is_approximate: bool = False  # whether targets may take the hardware's approximations, and finite values
    forwarded_values: int = 0  # in a program of fused calls, the loads that an earlier call's result replaces

    @functools.cached_property
    def cost(self) -> int:
        """The approximate work for one point, in additions."""
        return sum(
            node.op.spec.cost * (len(node.entries) if node.op is Op.CONSTANTS else 1) for node in self.nodes
        )

    @functools.cached_property
    def inputs(self) -> list[int]:
        """The numbers of the inputs that are read, in ascending order."""
        return sorted(node.number for node in self.nodes if node.op is Op.INPUT)

    @functools.cached_property
    def double_inputs(self) -> frozenset[int]:
        """The numbers of the inputs that are float64 in any precision."""
        return frozenset(
            node.number for node in self.nodes if node.op is Op.INPUT and node.kind is Kind.DOUBLE
        )

    @functools.cached_property
    def counters(self) -> list[int]:
        """The numbers of the loops' counters."""
        return [node.number for node in self.nodes if node.op is Op.COUNTER]

    def unused_counters(self) -> Iterator[int]:
        """Numbers for the counters of loops that a pass adds."""
        return itertools.count(1 + max(self.counters, default=0))

    @functools.cached_property
    def max_live_values(self) -> int:
        """The peak number of live values in node order. Constants do not count, and outputs die at once."""
        live: set[int] = set()
        peak = 0
        for position, node in reversed(list(enumerate(self.nodes))):
            live.discard(position)
            live.update([arg for arg in node.args if self.nodes[arg].op is not Op.CONST])
            peak = max(peak, len(live))
        return peak

    def use_counts(self) -> Counter[int]:
        return Counter([*self.outputs, *(arg for node in self.nodes for arg in node.args)])

    def without_derivatives(self) -> "Program":
        """The program with each CUSTOM_DERIVATIVE replaced by its value."""
        if all(node.op is not Op.CUSTOM_DERIVATIVE for node in self.nodes):
            return self
        value = [
            node.args[0] if node.op is Op.CUSTOM_DERIVATIVE else at for at, node in enumerate(self.nodes)
        ]
        nodes = [node._replace(args=tuple([value[arg] for arg in node.args])) for node in self.nodes]
        return self.with_nodes(nodes, [value[output] for output in self.outputs])

    def with_nodes(self, nodes: Sequence[Node], outputs: Sequence[int]) -> "Program":
        """A program with the same inputs, of those nodes that the outputs need, in the given order."""
        needed = set(outputs)
        for position in reversed(range(len(nodes))):
            if position in needed:
                needed.update(nodes[position].args)
        moved = dict(zip(sorted(needed), itertools.count()))
        kept = [
            Node(op, tuple([moved[arg] for arg in args]), value, kind)
            for op, args, value, kind in map(nodes.__getitem__, moved)
        ]
        return dataclasses.replace(self, nodes=tuple(kept), outputs=tuple(map(moved.__getitem__, outputs)))

    def __str__(self) -> str:
        lines = [f"%{position} = {node}" for position, node in enumerate(self.nodes)]
        return "\n".join([*lines, " ".join(["return", *(f"%{output}" for output in self.outputs)])])


class Builder:
    """Builds a program, with value numbering and constant folding.

    A custom derivative is held beside its value, so that folding and pattern matching see the value itself.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._positions: dict[Node, int] = {}
        self._counters = itertools.count()
        # By the position of a value: those of the operands, and the rule.
        self.custom_derivatives: dict[int, tuple[tuple[int, ...], DerivativeRule]] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, position: int) -> Node:
        return self._nodes[position]

    def input(self, number: int, kind: Kind = Kind.REAL) -> int:
        return self._intern(Node(Op.INPUT, (), number, kind))

    def constant(self, value: Constant | float, kind: Kind = Kind.REAL) -> int:
        constant = value if isinstance(value, Constant) else Constant.of(value)
        return self._intern(Node(Op.CONST, (), constant, kind))

    def constants(self, values: Sequence[Constant]) -> int:
        return self._intern(Node(Op.CONSTANTS, (), tuple(values), Kind.TABLE))

    def counter(self, number: int | None = None) -> int:
        """Add a new loop's COUNTER. If loops are copied in too, take `number` from `unused_counters`."""
        return self.structure(Op.COUNTER, (), next(self._counters) if number is None else number)

    def structure(self, op: Op, args: Sequence[int], number: int | None = None) -> int:
        """Add a structural node (a part of a loop, or a LOOKUP), with no folding or type check."""
        return self._intern(Node(op, tuple(args), number, op.spec.result))

    def apply(self, op: Op, *args: int) -> int:
        spec = op.spec
        operands = [self._nodes[arg] for arg in args]
        kinds = tuple([operand.kind for operand in operands])
        assert spec.is_function, f"{op.name} is no function of its operands"
        assert kinds == spec.operands, f"{op.name} takes {spec.operands}, not {kinds}"
        if op in _SIMPLIFIABLE and (operand := self._simplify(op, args, operands)) is not None:
            return operand
        constants = [operand.value for operand in operands if isinstance(operand.value, Constant)]
        if spec.exact and len(constants) == len(args) and _can_fold(op, constants):
            return self._intern(Node(Op.CONST, (), evaluate(spec.exact, constants), spec.result))
        return self._intern(Node(op, tuple(sorted(args)) if spec.commutative else args, None, spec.result))

    def fusible(self, position: int) -> int:
        """The same value, flagged `FUSIBLE` if it is an ADD."""
        node = self._nodes[position]
        return self._intern(node._replace(value=AddFlag.FUSIBLE)) if node.op is Op.ADD else position

    def set_derivative(self, position: int, operands: Sequence[int], rule: DerivativeRule) -> None:
        """Attach a custom derivative to a node, unless it has one, is a leaf, or precedes `operands`."""
        nodes = self._nodes
        if nodes[position].args and all(at < position or nodes[at].op is Op.CONST for at in operands):
            self.custom_derivatives.setdefault(position, (tuple(operands), rule))

    def copy(self, node: Node, args: Sequence[int]) -> int:
        """Add another program's node, on these operands."""
        if node.op.spec.is_function:
            position = self.apply(node.op, *args)
            return self.fusible(position) if node.is_fusible else position
        if isinstance(node.value, DerivativeRule):
            self.set_derivative(args[0], args[1:], node.value)
            return args[0]
        return self._intern(Node(node.op, tuple(args), node.value, node.kind))

    def finish(
        self, outputs: Sequence[int], n_inputs: int, nonnegative_inputs: frozenset[int] = frozenset()
    ) -> Program:
        """The program to run, without custom derivatives. Its depth-first order keeps few values live."""
        depths: list[int] = []
        depth_of = depths.__getitem__
        for node in self._nodes[: max(outputs, default=-1) + 1]:
            depths.append(1 + max(map(depth_of, node.args)) if node.args else 1)
        placed: dict[int, int] = {}
        nodes: list[Node] = []
        pending = list(reversed(outputs))
        while pending:
            position = pending.pop()
            if position in placed:
                continue
            node = self._nodes[position]
            args: tuple[Any, ...] = tuple(map(placed.get, node.args))
            if None in args:
                pending += [position, *sorted(node.args, key=depth_of)]
            else:
                placed[position] = len(nodes)
                nodes.append(Node(node.op, args, node.value, node.kind) if args else node)
        return Program(
            tuple(nodes), tuple(placed[output] for output in outputs), n_inputs, nonnegative_inputs
        )

    def finish_differentiable(
        self, outputs: Sequence[int], n_inputs: int, nonnegative_inputs: frozenset[int] = frozenset()
    ) -> Program:
        """The program with its custom derivatives as nodes, so that it can be differentiated later."""
        nodes, moved = list[Node](), dict[int, int]()
        # Constants go first, since a rule's operand may be one that was added after the value.
        for position, node in sorted(enumerate(self._nodes), key=lambda pair: pair[1].op is not Op.CONST):
            nodes.append(node._replace(args=tuple([moved[arg] for arg in node.args])))
            if position in self.custom_derivatives:
                operands, rule = self.custom_derivatives[position]
                nodes.append(
                    Node(Op.CUSTOM_DERIVATIVE, (len(nodes) - 1, *map(moved.__getitem__, operands)), rule)
                )
            moved[position] = len(nodes) - 1
        return Program((), (), n_inputs, nonnegative_inputs).with_nodes(nodes, [moved[at] for at in outputs])

    def replacing(self, program: Program, outputs: Sequence[int]) -> Program:
        """Finish a pass: return a program with `program`'s inputs and the live nodes, in the order built."""
        return program.with_nodes(self._nodes, outputs)

    def _simplify(self, op: Op, args: Sequence[int], operands: Sequence[Node]) -> int | None:
        """The existing node that the operation equals, bit for bit, if there is one."""
        if op is Op.SELECT:
            if (condition := operands[0].constant) is not None:
                return args[1] if condition.mantissa else args[2]
            return args[1] if args[1] == args[2] else None
        if op in (Op.NEG, Op.NOT):
            return operands[0].args[0] if operands[0].op is op else None
        for side, operand in enumerate(operands):
            if operand.constant is not None:
                decides = bool(operand.constant.mantissa) == (op is Op.OR)
                return args[side if decides else 1 - side]
        return None

    def _intern(self, node: Node) -> int:
        position = self._positions.setdefault(node, len(self._nodes))
        if position == len(self._nodes):
            self._nodes.append(node)
        return position


def _can_fold(op: Op, operands: Sequence[Constant]) -> bool:
    # mpmath does not follow IEEE 754 on infinities and NaN; the kernel does.
    if not all(operand.is_finite for operand in operands):
        return op is Op.NEG
    return not op.spec.slow_when_huge or operands[-1].magnitude <= _MAX_FOLDED_MAGNITUDE
