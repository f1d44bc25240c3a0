"""Compiles rewrite rules to bytecode for the e-matching kernel."""

from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.errors import ArgumentValueError
from alkajit.ir.analysis.reach import reached
from . import keys
from .kernels.matching import REGISTERS, ROOT, ROOT_CURSOR, ZERO, Field, Opcode


class Rewrite(NamedTuple):
    """A rewrite rule. Each term is an operator or leaf (None for a variable) and its operands' indices."""

    name: str
    terms: Sequence[tuple[Hashable, Sequence[int]]]
    left: int
    right: int | None  # None if the rule only adds `facts` to the matched class
    guards: Mapping[int, int]  # by term: the facts that a variable must have
    facts: int = 0


def assemble(rewrites: Sequence[Rewrite], symbols: keys.SymbolTable) -> tuple[NDArray[np.uint64], ...]:
    """Compile the rules into two arrays: an entry for each (see `EntryField`), and their instructions."""
    code = [0]  # backtracking to 0 ends a rule
    entries = [_Assembler(rewrite, symbols, code).entry() for rewrite in rewrites]
    return np.array(entries, np.uint64), np.array(code, np.uint64)


class _MatchStep(IntEnum):
    """The ways to match a node of a pattern, from the cheapest to the costliest."""

    COMPARE = 0  # its class is known already
    BIND = 1  # it is a new variable
    LOOKUP = 2  # all its variables are known
    SCAN = 3  # iterate over the e-nodes of its class


class _Assembler:
    """Appends the instructions of one rule to `code`."""

    def __init__(self, rewrite: Rewrite, symbols: keys.SymbolTable, code: list[int]) -> None:
        self._rewrite = rewrite
        self._code = code
        self._nodes: list[tuple[int, Sequence[int]]] = []  # template (0 for a variable) and children
        self._node_of: list[int] = []  # by term
        for head, args in rewrite.terms:
            children = [self._node_of[arg] for arg in args]
            node = self._add_node(0, ()) if head is None else symbols.encode(head, children, self._add_node)
            self._node_of.append(node)
        self._guards = {self._node_of[term]: facts for term, facts in rewrite.guards.items()}
        self._bound: dict[int, int] = {}  # by pattern node: the register that holds its class
        self._free = ROOT_CURSOR + 2
        self._back = 0  # the last NEXT, to which a failure backtracks
        self._is_split = False  # whether a scan is already divided among the GPU lanes

    def entry(self) -> list[int]:
        rewrite, code, start = self._rewrite, self._code, len(self._code)
        left = self._node_of[rewrite.left]
        self._match(left)
        actions = len(code) + Field.COUNT  # after the YIELD
        if rewrite.right is None:
            self._emit(Opcode.ADD_FACTS, ROOT, rewrite.facts)
        else:
            self._yield_and_build(self._node_of[rewrite.right])
        template = self._nodes[left][0]
        return [template, template and keys.symbol_mask(template), start, actions, self._is_split]

    def _add_node(self, template: int, children: Sequence[int]) -> int:
        self._nodes.append((template, children))
        return len(self._nodes) - 1

    def _match(self, root: int) -> None:
        pending = self._bind(root, ROOT)
        while pending:
            kinds = [self._next_step(node) for node, _ in pending]
            node, register = pending.pop(kinds.index(kind := min(kinds)))
            if kind in (_MatchStep.COMPARE, _MatchStep.LOOKUP):
                self._emit(Opcode.COMPARE, register, self._resolve(node, Opcode.LOOKUP))
            else:
                pending += self._bind(node, register)

    def _next_step(self, node: int) -> _MatchStep:
        if node in self._bound:
            return _MatchStep.COMPARE
        if not self._nodes[node][0]:
            return _MatchStep.BIND
        has_new_variable = not all(self._nodes[below][0] for below in self._unbound(node))
        return _MatchStep.SCAN if has_new_variable else _MatchStep.LOOKUP

    def _yield_and_build(self, right: int) -> None:
        """Emit a YIELD, the instructions that build the right side, and the list of registers to save."""
        code, yield_at, first_built = self._code, len(self._code), self._free
        self._emit(Opcode.YIELD, 0, 0)
        self._emit(Opcode.UNION, ZERO, self._resolve(right, Opcode.BUILD))
        actions = code[yield_at + Field.COUNT :]
        # The x of the UNION, which comes last, is no operand.
        read = {*actions[Field.X : -Field.COUNT : Field.COUNT], *actions[Field.Y :: Field.COUNT]}
        listed = sorted(register for register in read if register < first_built)
        code[yield_at + Field.X], code[yield_at + Field.Y] = len(code), len(listed)
        code += listed

    def _bind(self, node: int, register: int) -> list[tuple[int, int]]:
        """Emit the match of one pattern node. Return its children, each with the register for its class."""
        (template, children), self._bound[node] = self._nodes[node], register
        if node in self._guards:
            self._emit(Opcode.GUARD, register, self._guards[node])
        if not children:
            return []
        cursor, step = ROOT_CURSOR, 1 if keys.commutes(template) else 2
        splits = register != ROOT and not self._is_split
        if register != ROOT:
            self._emit(Opcode.SCAN, register, 0, cursor := self._registers(2), template, step, splits)
            self._is_split = True
        self._emit(Opcode.NEXT, cursor, 0, first := self._registers(2), template, step, splits)
        self._back = len(self._code) - Field.COUNT
        return list(zip(children, (first, first + 1)[-len(children) :], strict=True))

    def _resolve(self, root: int, opcode: Opcode) -> int:
        """Emit `opcode` for each node under `root` that has no register yet, and return root's register."""
        for node in self._unbound(root):
            template, children = self._nodes[node]
            x, y = [ZERO, ZERO, *(self._bound[child] for child in children)][-2:]
            self._bound[node] = self._registers(1)
            self._emit(opcode, x, y, self._bound[node], template)
        return self._bound[root]

    def _unbound(self, root: int) -> list[int]:
        """List the pattern nodes at or below `root` that have no register yet, children first."""
        found = reached([root], lambda node: () if node in self._bound else self._nodes[node][1])
        return sorted(found - self._bound.keys())

    def _registers(self, count: int) -> int:
        self._free += count
        if self._free > REGISTERS:
            raise ArgumentValueError(
                f"the rule {self._rewrite.name!r} is too large",
                "Split it into steps. Two expressions without variables can be joined by `union`.",
            )
        return self._free - count

    def _emit(
        self, op: Opcode, x: int, y: int, z: int = 0, template: int = 0, step: int = 0, splits: bool = False
    ) -> None:
        self._code += op, x, y, z, self._back, template, keys.symbol_mask(template), step, splits
