"""A program being edited. A node lives while it has uses, and may have later nodes as operands."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from alkajit.ir import Builder, Node, Op, Program
from alkajit.ir.analysis.reach import reached


class Draft:
    """For each node, `classes` has its class in an e-graph, and `masks` the arrays that it depends on."""

    def __init__(self, program: Program, classes: Sequence[int], masks: Sequence[int]) -> None:
        self.first = program
        self.nodes, self.classes, self.masks = list(program.nodes), list(classes), list(masks)
        self.uses = program.use_counts()
        self.has_changed = False
        self._outputs, self._order = list(program.outputs), list(range(len(classes)))
        self._members: dict[int, list[int]] = defaultdict(list)
        for position, owner in enumerate(classes):
            self._members[owner].append(position)

    def living(self) -> list[int]:
        return [position for position, uses in self.uses.items() if uses]

    def members(self, owner: int) -> list[int]:
        return [position for position in self._members.get(owner, ()) if self.uses[position]]

    def below(self, roots: Iterable[int]) -> set[int]:
        """The roots too."""
        return reached(roots, lambda position: self.nodes[position].args)

    def above(self, root: int) -> set[int]:
        """The root too."""
        users = defaultdict(list)
        for position in self.living():
            for arg in self.nodes[position].args:
                users[arg].append(position)
        return reached([root], users.__getitem__)

    def outside_branches(self) -> set[int]:
        nodes = self.nodes
        return reached(self._outputs, lambda at: nodes[at].args[: 1 if nodes[at].op is Op.SELECT else None])

    def append(self, node: Node, owner: int) -> int:
        """It has no uses yet."""
        self.nodes.append(node)
        self.classes.append(owner)
        self.masks.append(0)
        for arg in node.args:
            self.masks[-1] |= self.masks[arg]
        return len(self.nodes) - 1

    def truncate(self, size: int) -> None:
        del self.nodes[size:], self.classes[size:], self.masks[size:]

    @contextmanager
    def trying(self, old: int, new: int | None) -> Iterator[tuple[list[int], list[int]]]:
        """For the block, `new` has the uses of `old`. It gets the nodes that are born, and those that die."""
        count = self.uses[old]
        yield [] if new is None else self._count(new, count), self._count(old, -count)
        self._count(old, count)
        if new is not None:
            self._count(new, -count)

    def replace(self, old: int, new: int) -> None:
        def moved(positions: Sequence[int]) -> list[int]:
            return [new if position == old else position for position in positions]

        for position in self._count(new, count := self.uses[old]):
            self._members[self.classes[position]].append(position)
        self._count(old, -count)
        self.nodes = [
            node._replace(args=tuple(moved(node.args))) if old in node.args else node for node in self.nodes
        ]
        self._outputs, self._order, self.has_changed = moved(self._outputs), moved(self._order), True

    def program(self) -> Program:
        """In the first order, but for what is needed sooner."""
        builder, moved = Builder(), dict[int, int]()
        pending = [position for position in reversed(self._order) if self.uses[position]]
        while pending:
            if (position := pending.pop()) in moved:
                continue
            node = self.nodes[position]
            if missing := [arg for arg in node.args if arg not in moved]:
                pending += [position, *missing]
            else:
                moved[position] = builder.copy(node, [moved[arg] for arg in node.args])
        return builder.replacing(self.first, [moved[output] for output in self._outputs])

    def _count(self, root: int, change: int) -> list[int]:
        """Add to a node's uses, and give the nodes that come to life or die."""
        found, pending = [], [(root, change)]
        while pending:
            position, step = pending.pop()
            before = self.uses[position]
            self.uses[position] += step
            if not before or not self.uses[position]:
                found.append(position)
                pending += [(arg, 1 if step > 0 else -1) for arg in self.nodes[position].args]
        return found
