"""Carries derivatives from outputs back to variables."""

import heapq
from collections.abc import Callable, Collection, Sequence

from alkajit.ir import Builder, Kind, Node, Op, Term
from alkajit.ir.loops import Loop
from .guards import Adjoint, Guard, gather
from .loops import slots_behind, with_tangents
from .partials import EdgePartial, times
from .quotients import links_past_divisor, logarithmic_links
from .rules.elementary import JUMPS, partial_derivative, share_of


class Reverse:
    """`varied` are the numbers of inputs. `links_of_read` ties those, and look-ups in them, to variables."""

    def __init__(
        self,
        outputs: Sequence[Term],
        varied: Collection[int],
        links_of_read: Callable[[Term], list[EdgePartial]],
    ) -> None:
        self._builder: Builder = outputs[0].builder
        self._links_of_read = links_of_read
        self._active: set[int] = set()
        self._links: dict[int, list[EdgePartial]] = {}
        self._loops: dict[int, frozenset[int]] = {}  # the counters that a node depends on, if any
        self._loop_links: dict[int, dict[int, list[EdgePartial]]] = {}  # by slot
        self.outputs = self._extend_loops(outputs, varied)

    def sweep(self, seeds: Sequence[tuple[Term, Term]]) -> dict[int, Term]:
        """By variable, the sum of each of these `outputs`' derivatives times its seed."""
        found = self._sweep(seeds, lambda position: position < 0)
        return {variable: partial.value for variable, partial in found.items()}

    def _extend_loops(self, outputs: Sequence[Term], varied: Collection[int]) -> list[Term]:
        """Builds every node again, which changes those alone that follow from an extended loop."""
        builder, slopes = self._builder, dict(self._builder.slopes)
        useful, moved = self._useful(outputs), list[int]()
        for position in range(len(builder)):
            node = builder[position]
            args = [moved[arg] for arg in node.args]
            new = position if tuple(args) == node.args else builder.copy(node, args)
            if new != position and (own := slopes.get(position)):
                operands = tuple(moved[one] if one < position else one for one in own.operands)
                builder.slopes[new] = own._replace(operands=operands)
            if loops := self._loops_around(builder[new]):
                self._loops[new] = loops
            if node.op is Op.LOOP and position in useful:
                new = self._extended(new, useful[position])
            elif position in useful and self._is_varied(new, varied):
                self._active.add(new)
            moved.append(new)
        return [Term(builder, moved[output.position]) for output in outputs]

    def _useful(self, outputs: Sequence[Term]) -> dict[int, set[int]]:
        """The nodes whose change can reach an output. For a loop, also the slots through which it does."""
        useful: dict[int, set[int]] = {output.position: set() for output in outputs}
        for position in reversed(range(len(self._builder))):
            if position not in useful:
                continue
            node = self._builder[position]
            operands = self._operands(position)
            if node.op is Op.LOOP:
                loop = Loop.of(node.args)
                useful[position] = slots = slots_behind(Term(self._builder, position), useful[position])
                operands = [values[slot] for slot in slots for values in (loop.initial, loop.next)]
            for operand in operands:
                useful.setdefault(operand, set())
            if node.op is Op.RESULT:
                useful[node.args[0]].add(node.number)
        return useful

    def _operands(self, position: int) -> Sequence[int]:
        """Those that its derivative comes from."""
        if own := self._builder.slopes.get(position):
            return own.operands
        node = self._builder[position]
        return node.args if node.kind is Kind.REAL and node.op not in JUMPS else ()

    def _loops_around(self, node: Node) -> frozenset[int]:
        if node.op is Op.COUNTER:
            return frozenset([node.number])
        loops = frozenset[int]().union(*(self._loops.get(arg, ()) for arg in node.args))
        return loops - self._loops[Loop.of(node.args).counter] if node.op is Op.LOOP else loops

    def _is_varied(self, position: int, varied: Collection[int]) -> bool:
        node = self._builder[position]
        if node.op is Op.RESULT:
            return bool(self._loop_links[node.args[0]][node.number])
        if node.op is Op.INPUT:
            return node.number in varied
        return node.op is Op.CARRIED or not self._active.isdisjoint(self._operands(position))

    def _sweep(self, seeds: Sequence[tuple[Term, Term]], is_end: Callable[[int], bool]) -> dict[int, Adjoint]:
        # By position, and by whether they are derivatives by its logarithm. Those come first.
        terms: dict[tuple[int, bool], dict[Guard, list[Term]]] = {}
        pending: list[tuple[int, int]] = []

        def add(position: int, guard: Guard, value: Term, is_logarithmic: bool = False) -> None:
            if (position, is_logarithmic) not in terms:
                heapq.heappush(pending, (-position, -is_logarithmic))
            terms.setdefault((position, is_logarithmic), {}).setdefault(guard, []).append(value)

        root, found = Guard(), {}
        for output, seed in seeds:
            if output.position in self._active:
                add(output.position, root, seed)
        while pending:
            first = heapq.heappop(pending)
            position, is_logarithmic = -first[0], bool(first[1])
            is_found = is_end(position) and not is_logarithmic
            guard, partial = gather(terms.pop((position, is_logarithmic)), up_to_root=is_found)
            if is_found:
                found[position] = partial
                continue
            guard, term = guard.where(partial.reached), Term(self._builder, position)
            if not is_logarithmic:
                links = self._links_of(position)
            else:
                links = (
                    [EdgePartial(position, 1 / term)]
                    if is_end(position)
                    else logarithmic_links(term, self._links_of)
                )
            for link in links:
                add(
                    link.operand,
                    guard.where(link.where),
                    times(partial.value, link.slope),
                    link.is_logarithmic,
                )
        return found

    def _links_of(self, position: int) -> list[EdgePartial]:
        if position not in self._links:
            links = self._find_links(Term(self._builder, position))
            self._links[position] = [
                link
                for link in links
                if not any(part and part.is_constant(0) for part in (link.slope, link.where))
            ]
        return self._links[position]

    def _find_links(self, term: Term) -> list[EdgePartial]:
        node, active = term.node, self._active
        if node.op in (Op.INPUT, Op.LOOKUP):
            return self._links_of_read(term)
        if own := self._builder.slopes.get(term.position):
            sizes = [Term(self._builder, operand) for operand in own.operands]
            operands = [-size if at in own.negated else size for at, size in enumerate(sizes)]
            slopes = {at: own.slope(at, operands) for at, one in enumerate(own.operands) if one in active}
            return [
                EdgePartial(own.operands[at], -one if at in own.negated else one)
                for at, one in slopes.items()
            ]
        if node.op is Op.RESULT:
            return self._loop_links[node.args[0]][node.number]
        if node.op is Op.DIV:
            return links_past_divisor(term, active, self._links_of)
        return [
            EdgePartial(operand, partial_derivative(term, number), share_of(term, number))
            for number, operand in enumerate(node.args)
            if operand in active
        ]

    def _extended(self, position: int, slots: set[int]) -> int:
        counter = self._builder[Loop.of(self._builder[position].args).counter].number

        def step(following: Term) -> dict[int, Adjoint]:
            def is_end(at: int) -> bool:
                if counter not in self._loops.get(at, ()):
                    return True
                return self._builder[at].op is Op.CARRIED and self._loops[at] == {counter}

            return self._sweep([(following, following.lift(1))], is_end)

        loop, links = with_tangents(Term(self._builder, position), slots, step, self._active)
        self._loop_links[loop.position] = links
        self._loops[loop.position] = self._loops.get(position, frozenset())
        return loop.position
