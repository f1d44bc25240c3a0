"""Rules as data: turns patterns into instructions for the kernel that matches and applies them."""

from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.errors import ArgumentValueError
from alkajit.ir.analysis.reach import reached
from . import keys
from .kernels.matching import REGISTERS, ROOT, ROOT_CURSOR, ZERO, Code, Field


class Rewrite(NamedTuple):
    """`terms` are heads on the positions of earlier terms. A head of None is a variable."""

    name: str
    terms: Sequence[tuple[Hashable, Sequence[int]]]
    left: int
    right: int | None  # without one, the match gets the facts `notes`
    guards: Mapping[int, int]  # the facts that a variable must have
    notes: int = 0


class Bytecode(NamedTuple):
    entries: NDArray[np.uint64]  # a row for each rule
    code: NDArray[np.uint64]


def assemble(rewrites: Sequence[Rewrite], alphabet: keys.Alphabet) -> Bytecode:
    code = [0]  # going back to 0 ends a rule
    entries = [_Assembler(rewrite, alphabet, code).entry() for rewrite in rewrites]
    return Bytecode(np.array(entries, np.uint64), np.array(code, np.uint64))


class _Task(IntEnum):
    """What is left to do for a row of a pattern, cheapest first."""

    COMPARE = 0  # its class is known already
    BIND = 1  # it is a new variable
    LOOK_UP = 2  # all its variables are known
    SCAN = 3  # the rows of its class


class _Assembler:
    def __init__(self, rewrite: Rewrite, alphabet: keys.Alphabet, code: list[int]) -> None:
        self._rewrite = rewrite
        self._code = code
        self._rows: list[tuple[int, Sequence[int]]] = []  # a template of 0 is a variable
        self._row_of: list[int] = []  # by term
        for head, args in rewrite.terms:
            children = [self._row_of[arg] for arg in args]
            self._row_of.append(
                self._row(0, ()) if head is None else alphabet.spell(head, children, self._row)
            )
        self._guards = {self._row_of[term]: facts for term, facts in rewrite.guards.items()}
        self._bound: dict[int, int] = {}  # registers, by row
        self._free = ROOT_CURSOR + 2
        self._back = 0  # the last NEXT
        self._is_split = False  # whether a row's lanes share a scan

    def entry(self) -> list[int]:
        rewrite, code, start = self._rewrite, self._code, len(self._code)
        left = self._row_of[rewrite.left]
        self._match(left)
        actions = len(code) + Field.COUNT  # after the KEEP
        if rewrite.right is None:
            self._emit(Code.NOTE, ROOT, rewrite.notes)
        else:
            self._keep_and_build(self._row_of[rewrite.right])
        template = self._rows[left][0]
        return [template, template and keys.symbol_mask(template), start, actions, self._is_split]

    def _row(self, template: int, children: Sequence[int]) -> int:
        self._rows.append((template, children))
        return len(self._rows) - 1

    def _match(self, root: int) -> None:
        pending = self._bind(root, ROOT)
        while pending:
            tasks = [self._task(row) for row, _ in pending]
            row, register = pending.pop(tasks.index(task := min(tasks)))
            if task in (_Task.COMPARE, _Task.LOOK_UP):
                self._emit(Code.SAME, register, self._made(row, Code.PROBE))
            else:
                pending += self._bind(row, register)

    def _task(self, row: int) -> _Task:
        if row in self._bound:
            return _Task.COMPARE
        if not self._rows[row][0]:
            return _Task.BIND
        return _Task.LOOK_UP if all(self._rows[below][0] for below in self._unbound(row)) else _Task.SCAN

    def _keep_and_build(self, right: int) -> None:
        """The KEEP lists the registers of the match that the actions read, after the last of them."""
        code, keep, first_made = self._code, len(self._code), self._free
        self._emit(Code.KEEP, 0, 0)
        self._emit(Code.UNION, ZERO, self._made(right, Code.BUILD))
        actions = code[keep + Field.COUNT :]
        # The x of the UNION, which comes last, is no operand.
        read = {*actions[Field.X : -Field.COUNT : Field.COUNT], *actions[Field.Y :: Field.COUNT]}
        listed = sorted(register for register in read if register < first_made)
        code[keep + Field.X], code[keep + Field.Y] = len(code), len(listed)
        code += listed

    def _bind(self, row: int, register: int) -> list[tuple[int, int]]:
        """Gives the children, each with the register that holds its class."""
        (template, children), self._bound[row] = self._rows[row], register
        if row in self._guards:
            self._emit(Code.GUARD, register, self._guards[row])
        if not children:
            return []
        cursor, step = ROOT_CURSOR, 1 if keys.commutes(template) else 2
        splits = register != ROOT and not self._is_split
        if register != ROOT:
            self._emit(Code.OPEN, register, 0, cursor := self._registers(2), template, step, splits)
            self._is_split = True
        self._emit(Code.NEXT, cursor, 0, first := self._registers(2), template, step, splits)
        self._back = len(self._code) - Field.COUNT
        return list(zip(children, (first, first + 1)[-len(children) :], strict=True))

    def _made(self, root: int, code: Code) -> int:
        """The register of a row, after a PROBE or a BUILD for each of its parts that has none."""
        for row in self._unbound(root):
            template, children = self._rows[row]
            x, y = [ZERO, ZERO, *(self._bound[child] for child in children)][-2:]
            self._bound[row] = self._registers(1)
            self._emit(code, x, y, self._bound[row], template)
        return self._bound[root]

    def _unbound(self, root: int) -> list[int]:
        """At or below a row, children first."""
        found = reached([root], lambda row: () if row in self._bound else self._rows[row][1])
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
        self, code: Code, x: int, y: int, z: int = 0, template: int = 0, step: int = 0, splits: bool = False
    ) -> None:
        self._code += code, x, y, z, self._back, template, keys.symbol_mask(template), step, splits
