"""The linearisation of a program: a graph whose edges hold partial derivatives. Both sweeps run over it."""

from collections.abc import Callable, Collection, Sequence

from alkajit.ir import Builder, Kind, Node, Op, Term
from alkajit.ir.loops import Loop
from .guards import Adjoint
from .loops import slots_behind, with_tangents
from .partials import EdgePartial
from .quotients import edges_past_base, edges_past_divisor, logarithmic_edges
from .reverse import adjoints
from .rules.elementary import PIECEWISE_CONSTANT, activity_mask, partial_derivative


class Linearization:
    """The partial derivatives of some terms, down to variables, which are named by negative numbers.

    `varied` lists the inputs that depend on the variables, and `edges_of_read` gives the partials of such an
    INPUT or LOOKUP. Loops are rebuilt, so callers must use `self.outputs` in place of the given terms.
    """

    def __init__(
        self,
        outputs: Sequence[Term],
        varied: Collection[int],
        edges_of_read: Callable[[Term], list[EdgePartial]],
    ) -> None:
        self._builder: Builder = outputs[0].builder
        self._edges_of_read = edges_of_read
        self._active: set[int] = set()
        self._edges: dict[int, list[EdgePartial]] = {}
        self._loops: dict[int, frozenset[int]] = {}  # the counters that a node depends on, if any
        self._loop_edges: dict[int, dict[int, list[EdgePartial]]] = {}  # by loop and slot
        self.outputs = self._extend_loops(outputs, varied)

    def edges(self, position: int, is_logarithmic: bool = False) -> list[EdgePartial]:
        """The partials of a node, or of its logarithm, by its active operands. They are built on demand."""
        if is_logarithmic:
            return logarithmic_edges(Term(self._builder, position), self._edges_of)
        return self._edges_of(position) if position in self._active else []

    def pull_back(self, seeds: Sequence[tuple[Term, Term]]) -> dict[int, Term]:
        """Map each variable to its vector-Jacobian product. A seed is (one of `outputs`, cotangent)."""
        found = adjoints(self.edges, seeds, lambda position: position < 0)
        return {variable: adjoint.value for variable, adjoint in found.items()}

    def _extend_loops(self, outputs: Sequence[Term], varied: Collection[int]) -> list[Term]:
        """Run activity analysis, and add tangent slots to the loops. Return the rebuilt outputs."""
        builder, custom = self._builder, dict(self._builder.custom_derivatives)
        useful, moved = self._useful(outputs), list[int]()
        for position in range(len(builder)):
            node = builder[position]
            args = [moved[arg] for arg in node.args]
            new = position if tuple(args) == node.args else builder.copy(node, args)
            loops = self._loops_around(builder[new])
            if position in custom:
                old, rule = custom[position]
                operands = tuple(moved[at] if at < position else at for at in old)
                if new == position and operands != old:  # it must follow operands that it does not read
                    new = builder.apply(Op.FENCE, position)
                builder.custom_derivatives[new] = operands, rule
            if loops:
                self._loops[new] = loops
            if node.op is Op.LOOP and position in useful:
                new = self._extended(new, useful[position])
            elif position in useful and self._is_varied(new, varied):
                self._active.add(new)
            moved.append(new)
        return [Term(builder, moved[output.position]) for output in outputs]

    def _useful(self, outputs: Sequence[Term]) -> dict[int, set[int]]:
        """Map each node that differentiably affects an output to its slots that do (only loops have any)."""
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
        """The operands by which a node has partial derivatives."""
        if custom := self._builder.custom_derivatives.get(position):
            return custom[0]
        node = self._builder[position]
        return node.args if node.kind is Kind.REAL and node.op not in PIECEWISE_CONSTANT else ()

    def _loops_around(self, node: Node) -> frozenset[int]:
        if node.op is Op.COUNTER:
            return frozenset([node.number])
        loops = frozenset[int]().union(*(self._loops.get(arg, ()) for arg in node.args))
        return loops - self._loops[Loop.of(node.args).counter] if node.op is Op.LOOP else loops

    def _is_varied(self, position: int, varied: Collection[int]) -> bool:
        node = self._builder[position]
        if node.op is Op.RESULT:
            return bool(self._loop_edges[node.args[0]][node.number])
        if node.op is Op.INPUT:
            return node.number in varied
        return node.op is Op.CARRIED or not self._active.isdisjoint(self._operands(position))

    def _edges_of(self, position: int) -> list[EdgePartial]:
        if position not in self._edges:
            self._edges[position] = [
                edge
                for edge in self._find_edges(Term(self._builder, position))
                if not any(part and part.is_constant(0) for part in (edge.partial, edge.where))
            ]
        return self._edges[position]

    def _find_edges(self, term: Term) -> list[EdgePartial]:
        node, active = term.node, self._active
        if node.op in (Op.INPUT, Op.LOOKUP):
            return self._edges_of_read(term)
        if term.position in self._builder.custom_derivatives:
            args, (rule, parameters, negated) = self._builder.custom_derivatives[term.position]
            unsigned = [Term(self._builder, arg) for arg in args]
            operands = [-operand if at in negated else operand for at, operand in enumerate(unsigned)]
            partials = {at: rule(*parameters, at, operands) for at, arg in enumerate(args) if arg in active}
            return [
                EdgePartial(args[at], -value if at in negated else value) for at, value in partials.items()
            ]
        if node.op is Op.RESULT:
            return self._loop_edges[node.args[0]][node.number]
        if node.op is Op.DIV:
            return edges_past_divisor(term, active, self._edges_of)
        return edges_past_base(term, self._edges_of) or [
            EdgePartial(operand, partial_derivative(term, index), activity_mask(term, index))
            for index, operand in enumerate(node.args)
            if operand in active
        ]

    def _extended(self, position: int, slots: set[int]) -> int:
        """Add tangents to these slots of the loop at `position`, and return the new loop's position."""
        counter = self._builder[Loop.of(self._builder[position].args).counter].number

        def is_end(at: int) -> bool:
            if counter not in self._loops.get(at, ()):
                return True
            return self._builder[at].op is Op.CARRIED and self._loops[at] == {counter}

        def graph(at: int, is_logarithmic: bool) -> list[EdgePartial]:
            if is_logarithmic and is_end(at):  # one tangent, where its parts would each take one
                return logarithmic_edges(Term(self._builder, at), self._edges_of, expands_sums=False)
            return self.edges(at, is_logarithmic)

        def partials_of(next_value: Term) -> dict[int, Adjoint]:
            is_active = next_value.position in self._active
            return adjoints(graph, [(next_value, next_value.lift(1))] if is_active else [], is_end)

        loop, edges = with_tangents(Term(self._builder, position), slots, partials_of, self._active)
        self._loop_edges[loop.position] = edges
        self._loops[loop.position] = self._loops.get(position, frozenset())
        return loop.position
