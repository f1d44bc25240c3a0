"""Nodes, programs, and the builder that makes them."""

import dataclasses
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from alkajit.support.attributes import cached_property
from .constants import Constant, fold
from .ops import Kind, Op

T = TypeVar("T")

# Past 2**this, exp and its like are left to the kernel, which sees infinity.
_MAX_FOLDED_MAGNITUDE = 1024
_SIMPLIFIABLE = frozenset({Op.SELECT, Op.NEG, Op.NOT, Op.AND, Op.OR})
# For inner loops, since Python is slow to find an enum's members.
_CONST, _CONSTANTS, _COUNTER, _INPUT = Op.CONST, Op.CONSTANTS, Op.COUNTER, Op.INPUT


class AddFlag(Enum):
    """An optional flag on an ADD node, like LLVM's fast-math flag `contract`."""

    FUSIBLE = 1  # in a complex product: unlike a difference that the user wrote, it may become a multiply-add
    DIFFERENCE = 2  # a part of a complex difference that the user wrote, whose minus sign may have moved away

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
    value: Constant | tuple[Constant | int, ...] | int | AddFlag | MathFlag | DerivativeRule | None = None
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
        assert self.op in (Op.CONSTANTS, Op.SCALARS)
        assert isinstance(self.value, tuple)
        return self.value

    @property
    def number(self) -> int:
        """The number of an INPUT or a COUNTER, or the slot of a CARRIED or a RESULT."""
        assert isinstance(self.value, int)
        return self.value


# Makes a node of a tuple of all four fields, twice as fast as `Node` does.
new_node: Callable[[tuple[Any, ...]], Node] = functools.partial(tuple.__new__, Node)


@dataclasses.dataclass(frozen=True)
class Program:
    """The computation for one point, as a DAG. Every node is needed, and comes after its operands."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    n_inputs: int
    nonnegative_inputs: frozenset[int]  # by the user's promise
    is_approximate: bool = False  # whether targets may take the hardware's approximations, and finite values
    forwarded_values: int = 0  # in a program of fused calls, the loads that an earlier call's result replaces
    has_many_formulas: bool = False  # as the optimiser found. The parts that hoisting makes keep it.

    @cached_property
    def by_op(self) -> Mapping[Op, Sequence[int]]:
        """The positions of the nodes of each operation that occurs, in ascending order."""
        found = defaultdict(list)
        for position, node in enumerate(self.nodes):
            found[node.op].append(position)
        return dict(found)

    def positions(self, *ops: Op) -> Sequence[int]:
        """The positions of the nodes of these operations, in ascending order."""
        by_op = self.by_op
        if len(ops) == 1:
            return by_op.get(ops[0], ())
        return sorted([position for op in ops if op in by_op for position in by_op[op]])

    @cached_property
    def cost(self) -> int:
        """The approximate work for one point, in additions."""
        total = 0
        for op, found in self.by_op.items():
            count = sum([len(self.nodes[at].entries) for at in found]) if op is _CONSTANTS else len(found)
            total += op.spec.cost * count
        return total

    @cached_property
    def inputs(self) -> list[int]:
        """The numbers of the inputs that are read, in ascending order."""
        nodes: Sequence[Any] = self.nodes
        return sorted([nodes[at].value for at in self.by_op.get(_INPUT, ())])

    @cached_property
    def double_inputs(self) -> frozenset[int]:
        """The numbers of the inputs that are float64 in any precision."""
        inputs, double = map(self.nodes.__getitem__, self.positions(Op.INPUT)), Kind.DOUBLE
        return frozenset([node.number for node in inputs if node.kind is double])

    @cached_property
    def counters(self) -> list[int]:
        """The numbers of the loops' counters."""
        return [self.nodes[at].number for at in self.by_op.get(_COUNTER, ())]

    def unused_counters(self) -> Iterator[int]:
        """Numbers for the counters of loops that a pass adds."""
        return itertools.count(1 + max(self.counters, default=0))

    @cached_property
    def max_live_values(self) -> int:
        """The peak number of live values in node order. Constants do not count, and outputs die at once."""
        nodes, live, peak = self.nodes, set[int](), 0
        for position in reversed(range(len(nodes))):
            live.discard(position)
            for arg in nodes[position].args:
                if nodes[arg].op is not _CONST:
                    live.add(arg)
            if len(live) > peak:
                peak = len(live)
        return peak

    @cached_property
    def use_counts(self) -> Sequence[int]:
        """How often each node is an operand or an output."""
        counts = [0] * len(self.nodes)
        for node in self.nodes:
            for arg in node.args:
                counts[arg] += 1
        for output in self.outputs:
            counts[output] += 1
        return counts

    def without_derivatives(self) -> "Program":
        """The program with each CUSTOM_DERIVATIVE replaced by its value."""
        if not (found := self.positions(Op.CUSTOM_DERIVATIVE)):
            return self
        value = list(range(len(self.nodes)))
        for position in found:
            value[position] = self.nodes[position].args[0]
        nodes = [renumbered(node, value) for node in self.nodes]
        return self.with_nodes(nodes, [value[output] for output in self.outputs])

    def with_nodes(
        self, nodes: Sequence[Node], outputs: Sequence[int], n_inputs: int | None = None
    ) -> "Program":
        """A program like this one, of those nodes that the outputs need, in the given order."""
        is_needed = [False] * len(nodes)
        for output in outputs:
            is_needed[output] = True
        for position in reversed(range(len(nodes))):
            if is_needed[position]:
                for arg in nodes[position].args:
                    is_needed[arg] = True
        if False in is_needed:
            first = is_needed.index(False)  # the nodes before it keep their positions
            moved = list(itertools.accumulate(is_needed, initial=0))
            later = itertools.compress(nodes[first:], is_needed[first:])
            nodes = [*nodes[:first], *[renumbered(node, moved) for node in later]]
            outputs = [moved[output] for output in outputs]
        return Program(
            tuple(nodes),
            tuple(outputs),
            self.n_inputs if n_inputs is None else n_inputs,
            self.nonnegative_inputs,
            self.is_approximate,
            self.forwarded_values,
            self.has_many_formulas,
        )

    def __str__(self) -> str:
        lines = [f"%{position} = {node}" for position, node in enumerate(self.nodes)]
        return "\n".join([*lines, " ".join(["return", *(f"%{output}" for output in self.outputs)])])


def renumbered(node: Node, moved: Sequence[int] | Mapping[int, int]) -> Node:
    """The node with each operand's position replaced by its entry in `moved`."""
    op, args, value, kind = node
    if len(args) == 2:
        return new_node((op, (moved[args[0]], moved[args[1]]), value, kind))
    return new_node((op, tuple([moved[arg] for arg in args]), value, kind)) if args else node


def once_per_program(analysis: Callable[[Program], T]) -> Callable[[Program], T]:
    """Keep an analysis' result with the program, for the passes that follow. They must not change it."""
    name = f"{analysis.__module__}.{analysis.__name__}"

    @functools.wraps(analysis)
    def memoized(program: Program) -> T:
        known: dict[str, T] = program.__dict__
        return known[name] if name in known else known.setdefault(name, analysis(program))

    return memoized


class Builder:
    """Builds a program, with value numbering and constant folding.

    A custom derivative is held beside its value, so that folding and pattern matching see the value itself.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []  # only ever appended to, or flagged
        # By a node's fields. An operation that was folded has the position of its result.
        self._positions: dict[tuple[Any, ...], int] = {}
        self._numbers: dict[tuple[float, Kind], int] = {}  # the constants that were given as numbers
        self._counters = itertools.count()
        self._max_nodes = sys.maxsize
        # By the position of a value: those of the operands, and the rule.
        self.custom_derivatives: dict[int, tuple[tuple[int, ...], DerivativeRule]] = {}
        self.memo: dict[int, Any] = {}  # what the rules have built for a PLACEHOLDER, by its position

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, position: int) -> Node:
        return self.nodes[position]

    def input(self, number: int, kind: Kind = Kind.REAL) -> int:
        return self._intern((_INPUT, (), number, kind))

    def constant(self, value: Constant | float, kind: Kind = Kind.REAL) -> int:
        if isinstance(value, Constant):
            return self._intern((_CONST, (), value, kind))
        if (position := self._numbers.get((value, kind))) is None:
            position = self._numbers[value, kind] = self._intern((_CONST, (), Constant.of(value), kind))
        return position

    def constants(self, values: Sequence[Constant]) -> int:
        return self._intern((Op.CONSTANTS, (), tuple(values), Kind.TABLE))

    def counter(self, number: int | None = None) -> int:
        """Add a new loop's COUNTER. If loops are copied in too, take `number` from `unused_counters`."""
        return self.structure(Op.COUNTER, (), next(self._counters) if number is None else number)

    def structure(self, op: Op, args: Sequence[int], number: int | None = None) -> int:
        """Add a structural node (a part of a loop, or a LOOKUP), with no folding or type check."""
        return self._intern((op, tuple(args), number, op.spec.result))

    def apply(self, op: Op, *args: int) -> int:
        spec, nodes = op.spec, self.nodes
        if spec.commutative and args[0] > args[1]:
            args = args[1], args[0]
        fields = op, args, None, spec.result
        if (position := self._positions.get(fields)) is not None:
            return position
        first, last = nodes[args[0]], nodes[args[-1]]
        # The verifier checks the rest.
        assert first.kind is spec.operands[0], f"{op.name} takes {spec.operands}, not {first.kind}"
        assert last.kind is spec.operands[-1], f"{op.name} takes {spec.operands}, not {last.kind}"
        if op in _SIMPLIFIABLE:
            position = self._simplify(op, args)
        if position is None and first.op is _CONST is last.op:
            position = self._fold(op, args)
        if position is None:
            if (position := len(nodes)) >= self._max_nodes:
                self._overflow()
            nodes.append(new_node(fields))
        self._positions[fields] = position
        return position

    def fusible(self, position: int) -> int:
        """The same value, flagged `FUSIBLE` if it is an ADD."""
        op, args, _, kind = self.nodes[position]
        return self._intern((op, args, AddFlag.FUSIBLE, kind)) if op is Op.ADD else position

    def mark_difference(self, position: int) -> None:
        """Flag an ADD that has no flag as a `DIFFERENCE`. It keeps its position and its value number."""
        op, args, value, kind = self.nodes[position]
        if op is Op.ADD and value is None:
            self.nodes[position] = new_node((op, args, AddFlag.DIFFERENCE, kind))

    def make_fusible(self, first: int) -> None:
        """Flag every ADD from this position on as `FUSIBLE`, just before the program is finished."""
        nodes, add = self.nodes, Op.ADD
        nodes[first:] = [
            new_node((add, n.args, AddFlag.FUSIBLE, n.kind)) if n.op is add else n for n in nodes[first:]
        ]

    def set_derivative(self, position: int, operands: Sequence[int], rule: DerivativeRule) -> None:
        """Attach a custom derivative to a node, unless it has one, is a leaf, or precedes `operands`."""
        nodes = self.nodes
        if nodes[position].args and all(at < position or nodes[at].op is Op.CONST for at in operands):
            self.custom_derivatives.setdefault(position, (tuple(operands), rule))

    def copy(self, node: Node, args: Sequence[int]) -> int:
        """Add another program's node, on these operands."""
        op, _, value, kind = node
        if op.spec.is_function:
            position = self.apply(op, *args)
            if value is None:
                return position
            if value is AddFlag.DIFFERENCE:
                self.mark_difference(position)
            return self.fusible(position) if node.is_fusible else position
        if isinstance(value, DerivativeRule):
            self.set_derivative(args[0], args[1:], value)
            return args[0]
        return self._intern((op, tuple(args), value, kind))

    def finish(
        self, outputs: Sequence[int], n_inputs: int, nonnegative_inputs: frozenset[int] = frozenset()
    ) -> Program:
        """The program to run, without custom derivatives. Its depth-first order keeps few values live."""
        built = self.nodes[: max(outputs, default=-1) + 1]
        depths: list[int] = []
        for node in built:
            deepest = 0
            for arg in node.args:
                if depths[arg] > deepest:
                    deepest = depths[arg]
            depths.append(deepest + 1)
        placed = [-1] * len(built)
        nodes: list[Node] = []
        pending = [*reversed(outputs)]  # ~position stands for a node whose operands are placed
        while pending:
            if (position := pending.pop()) < 0:
                placed[~position] = len(nodes)
                nodes.append(renumbered(built[~position], placed))
            elif placed[position] < 0:
                if not (args := built[position].args):
                    placed[position] = len(nodes)
                    nodes.append(built[position])
                    continue
                pending.append(~position)
                if len(args) == 2:  # the deepest operand goes first
                    pending += args if depths[args[0]] <= depths[args[1]] else args[::-1]
                else:
                    pending += sorted(args, key=depths.__getitem__) if len(args) > 2 else args
        return Program(tuple(nodes), tuple([placed[at] for at in outputs]), n_inputs, nonnegative_inputs)

    def finish_differentiable(
        self, outputs: Sequence[int], n_inputs: int, nonnegative_inputs: frozenset[int] = frozenset()
    ) -> Program:
        """The program with its custom derivatives as nodes, so that it can be differentiated later."""
        nodes, moved = list[Node](), dict[int, int]()
        # Constants go first, since a rule's operand may be one that was added after the value.
        for position, node in sorted(enumerate(self.nodes), key=lambda pair: pair[1].op is not _CONST):
            nodes.append(renumbered(node, moved))
            if position in self.custom_derivatives:
                operands, rule = self.custom_derivatives[position]
                nodes.append(
                    Node(Op.CUSTOM_DERIVATIVE, (len(nodes) - 1, *map(moved.__getitem__, operands)), rule)
                )
            moved[position] = len(nodes) - 1
        return Program((), (), n_inputs, nonnegative_inputs).with_nodes(nodes, [moved[at] for at in outputs])

    def replacing(self, program: Program, outputs: Sequence[int]) -> Program:
        """Finish a pass: return a program with `program`'s inputs and the live nodes, in the order built."""
        return program.with_nodes(self.nodes, outputs)

    def _simplify(self, op: Op, args: Sequence[int]) -> int | None:
        """The existing node that the operation equals, bit for bit, if there is one."""
        first = self.nodes[args[0]]
        if len(args) == 1:  # NEG or NOT
            return first.args[0] if first.op is op else None
        if op is Op.SELECT:
            if (condition := first.constant) is not None:
                return args[1] if condition.mantissa else args[2]
            return args[1] if args[1] == args[2] else None
        for side, arg in enumerate(args):
            if (constant := self.nodes[arg].constant) is not None:
                decides = bool(constant.mantissa) == (op is Op.OR)
                return args[side if decides else 1 - side]
        return None

    def _fold(self, op: Op, args: Sequence[int]) -> int | None:
        """The constant that the operation equals, if all its operands are constants that allow folding."""
        values = [self.nodes[arg].value for arg in args]
        constants, spec = [value for value in values if isinstance(value, Constant)], op.spec
        if spec.exact and len(constants) == len(args) and _can_fold(op, constants):
            return self._intern((_CONST, (), fold(spec.exact, *constants), spec.result))
        return None

    def _intern(self, fields: tuple[Any, ...]) -> int:
        if (position := self._positions.get(fields)) is None:
            if (position := len(self.nodes)) >= self._max_nodes:
                self._overflow()
            self.nodes.append(new_node(fields))
            self._positions[fields] = position
        return position

    def _overflow(self) -> None:
        """Called before each node beyond `_max_nodes`, so that a subclass can enforce a limit."""


def _can_fold(op: Op, operands: Sequence[Constant]) -> bool:
    # mpmath does not follow IEEE 754 on infinities and NaN; the kernel does.
    if not all(operand.is_finite for operand in operands):
        return op is Op.NEG
    return not op.spec.slow_when_huge or operands[-1].magnitude <= _MAX_FOLDED_MAGNITUDE
