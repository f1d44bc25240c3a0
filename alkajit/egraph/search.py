"""An e-graph of IR nodes, with constant folding and sign analysis. A head is a node without operands."""

from collections.abc import Mapping, Sequence

from alkajit.ir import Builder, Constant, Kind, Node, Op, Program
from . import keys
from .engine import Engine
from .identities import SIGNS, Fact, Identity
from .snapshot import Stop

_COMPARED_BITS = 2000  # the later bits of a constant depend on how it was computed


class Contradiction(Exception):
    """Raised after an unsound union: one class holds two different constants, or a constant and an input."""


class ProgramEGraph(Engine):
    """An e-graph of programs, in which both `lambdify` and `improve` search for equal forms."""

    def __init__(self, device: str | int = "cpu") -> None:
        super().__init__(device, lambda head: head.op.spec.commutative)
        self._folder = Builder()
        self._folded: dict[tuple[object, ...], Constant | None] = {}
        self._canonical: dict[tuple[int, ...], Constant] = {}  # by the bits that are compared

    def add_program(self, program: Program, facts: Mapping[int, Fact] = {}) -> list[int]:
        """Add a program, and return a handle for each node. `facts` maps node positions to known facts."""
        handles: list[int] = []
        for node in program.nodes:
            head = Node(Op.ADD) if node.op is Op.ADD else node._replace(args=())  # drops the FUSIBLE mark
            handles.append(self._add_node(head, [handles[arg] for arg in node.args]))
            if node.op is Op.INPUT and node.number in program.nonnegative_inputs:
                self.add_facts(handles[-1], Fact.NONNEGATIVE)
        for position, fact in facts.items():
            self.add_facts(handles[position], fact)
        return handles

    def saturate(self, identities: Sequence[Identity], iterations: int, max_enodes: int) -> Stop:
        """Apply the identities and the sign rules, folding constants after each iteration."""
        rewrites = [identity.rewrite() for identity in (*identities, *SIGNS)]
        for head, _ in (term for rewrite in rewrites for term in rewrite.terms):
            if isinstance(head, Node) and head.constant is not None:
                self._add_node(head)  # so that it has its facts
        return self.run_with_backoff(rewrites, iterations, max_enodes, self._fold)

    def _add_node(self, head: Node, args: Sequence[int] = ()) -> int:
        handle = self.add(head, args)
        if head.constant is not None and head.kind is Kind.REAL and head.constant.is_finite:
            self._canonical.setdefault(_compared(head.constant), head.constant)
            self.add_facts(handle, Fact.of(head.constant))
        return handle

    def _fold(self) -> None:
        """Fold constants: add a leaf to each class that has an e-node with only constant operands."""
        heads, leaves, operations = self.symbols.heads, [], []
        for key, eclass in self.rebuilt().enodes_with_fact(Fact.CONSTANT):
            symbol, args = keys.unpacked(key)
            if symbol == keys.PAIR or len(args) != heads[symbol][1]:  # a PAIR, or an operator on one
                continue
            head = heads[symbol][0]
            if args:
                operations.append((head.op, args, eclass))
            elif head.constant is None:
                raise Contradiction
            else:
                leaves.append((head.constant, eclass))
        # Of values that differ only in their last bits the least is used, whatever the order of e-nodes.
        leaves.sort(reverse=True)
        values = {eclass: constant for constant, eclass in leaves}
        found = sorted(
            (constant, eclass)
            for op, args, eclass in operations
            if (constant := self._value(op, [values[arg] for arg in args])) is not None
        )
        equal = []
        for constant, eclass in leaves + found:
            if eclass not in values:
                values[eclass] = self._canonical.get(_compared(constant), constant)
                equal.append((self._add_node(Node(Op.CONST, (), values[eclass])), eclass))
            elif _compared(values[eclass]) != _compared(constant):
                raise Contradiction
        self.rebuilt(equal)

    def _value(self, op: Op, operands: Sequence[Constant]) -> Constant | None:
        if (key := (op, *operands)) not in self._folded:
            value = None
            if op.spec.exact and op.spec.result is Kind.REAL:
                value = self._folder[self._folder.apply(op, *map(self._folder.constant, operands))].constant
            self._folded[key] = value if value is not None and value.is_finite else None
        return self._folded[key]


def _compared(constant: Constant) -> tuple[int, ...]:
    return constant.negative, constant.mantissa << _COMPARED_BITS >> constant.bits, constant.magnitude
