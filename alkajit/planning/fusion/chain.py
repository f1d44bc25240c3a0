"""Divides a sequence of recorded calls into groups, and keeps that division up to date."""

from typing import NamedTuple

from .accesses import CallAccesses
from .grouping import group_end
from .kernel import FusedKernel, Kernels


class Group(NamedTuple):
    """Consecutive calls that run as one kernel, or a call that runs alone."""

    numbers: range
    kernel: FusedKernel | None
    last_examined: int  # the last call on which its extent depends


class Chain:
    """Calls that run one after another on a target, with nothing between them. None is never fused."""

    def __init__(self, calls: list[CallAccesses | None], kernels: Kernels) -> None:
        self.calls = calls
        self._kernels = kernels
        self._groups: dict[int, Group] = {}  # by their first call
        self._in_order: list[Group] = []  # empty until they are all known

    def replace(self, number: int, call: CallAccesses | None) -> None:
        old = self.calls[number]
        if not (old is call or (old and call and old.differs_only_in_scalars(call))):
            groups, self._in_order = self._groups.items(), []
            self._groups = {start: one for start, one in groups if not start <= number <= one.last_examined}
        self.calls[number] = call

    def copy(self) -> "Chain":
        other = Chain(self.calls.copy(), self._kernels)
        other._groups = self._groups.copy()
        return other

    def groups(self) -> list[Group]:
        """List the groups in order. This compiles the kernels of any new ones."""
        if not self._in_order:
            groups, start = {}, 0
            while start < len(self.calls):
                groups[start] = self._groups.get(start) or self._group_from(start)
                start = groups[start].numbers.stop
            self._groups, self._in_order = groups, list(groups.values())
        return self._in_order

    def _group_from(self, start: int) -> Group:
        end, last_examined = group_end(self.calls, start)
        calls = list(filter(None, self.calls[start:end]))
        while len(calls) > 1:
            if kernel := self._kernels.fuse(calls):
                return Group(range(start, start + len(calls)), kernel, last_examined)
            calls.pop()  # a closing reduction, which must stay apart
        return Group(range(start, start + 1), None, last_examined)
