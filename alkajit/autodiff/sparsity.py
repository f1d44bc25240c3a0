"""Chooses between forward and reverse mode for a Jacobian, by counting each one's work from the sparsity.

Both modes are sparse: a node takes part only in the columns that it depends on, or in the rows that depend on
it. Any colouring of the columns or rows would have to give those distinct colours, so none does less work.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from alkajit.ir.analysis.reach import reached
from alkajit.support.limits import OPERATIONS
from .partials import is_reciprocal
from .reverse import Graph, Vertex

# Here a vertex is one number: 2*position for a node, and one more for its logarithm. Variables are negative.
Operands = Mapping[int, Sequence[int]]  # by vertex, in descending order
_SHARED = None
_PRODUCTS_PER_EDGE = 0.5  # in a reverse sweep, since the partials of a sum take none
_EDGES_PER_OPERATION = 8  # generously, since a partial of 1 takes none


def choose_carriers(graph: Graph, positions: Sequence[int]) -> list[Vertex]:
    """The vertices that get tangents in the cheaper mode. Reverse sweeps cover the others.

    In forward mode they are those that several sweeps would reach, unless repeating a sweep is cheaper. In
    either mode they include the nodes that depend on one variable, whose tangent is as cheap as an adjoint.
    """
    outputs = [2 * position for position in positions]
    operands, dividing = _operands(graph, outputs)
    univariate = _univariate(operands)
    plan = _ForwardPlan(operands, outputs, univariate, dividing)
    counts = plan.work(), _reverse_work(operands, outputs, univariate)
    # The counts advance in step, since finishing the worse one may take quadratic time.
    totals = [sum(map(len, operands.values())), 0]
    while (work := next(counts[mode := totals.index(min(totals))], None)) is not None:
        totals[mode] += work
        OPERATIONS.check(min(totals) / _EDGES_PER_OPERATION, "the derivative")
    if not mode:
        plan.eliminate(plan.carriers.difference(univariate, outputs))
    return [(vertex // 2, bool(vertex % 2)) for vertex in (univariate if mode else plan.carriers)]


def _operands(graph: Graph, outputs: Sequence[int]) -> tuple[Operands, set[int]]:
    """The graph below the outputs, and those of its vertices whose partials have a divisor."""
    found, dividing = dict[int, list[int]](), set[int]()

    def visit(vertex: int) -> list[int]:
        edges = graph(vertex // 2, bool(vertex % 2))
        own = found[vertex] = [2 * edge.operand + edge.is_logarithmic for edge in edges]
        if vertex % 2 or any(edge.is_logarithmic or is_reciprocal(edge.partial) for edge in edges):
            dividing.add(vertex)
        return [operand for operand in own if operand >= 0]

    reached(outputs, visit)
    return dict(sorted(found.items(), reverse=True)), dividing


def _univariate(operands: Operands) -> set[int]:
    """The nodes that depend on one variable, or on none."""
    variables: dict[int, set[int]] = {}
    for vertex in reversed(list(operands)):
        if all(operand < 0 or operand in variables for operand in operands[vertex]):
            own = set[int]().union(*[variables.get(operand, [operand]) for operand in operands[vertex]])
            if len(own) <= 1:
                variables[vertex] = own
    return set(variables)


class _ForwardPlan:
    """Forward mode's carriers, and the sweep from each of those and from each output."""

    def __init__(
        self,
        operands: Operands,
        outputs: Sequence[int],
        univariate: Collection[int],
        dividing: Collection[int],
    ) -> None:
        self.carriers: set[int] = set()
        self._edges: dict[int, int] = Counter()  # by sweep, how many it follows
        self._dividing: set[int] = set()  # the carriers whose sweeps divide
        self._columns: dict[int, set[int]] = {}  # by sweep, once `work` has come to it
        sweep_of: dict[int, int | None] = dict.fromkeys(outputs, _SHARED)  # the one sweep that reaches a node
        reads, read, divided = dict[int, set[int]](), set[int](), set[int]()
        for vertex, own in operands.items():
            # A carrier's sweep divides only once: the partial 1/u**2 may overflow where the tangent does not.
            divides_again = vertex in divided and vertex in dividing
            if (sweep := sweep_of[vertex]) is _SHARED or vertex in univariate or divides_again:
                sweep = vertex
                reads[vertex] = set()
                if vertex in read:
                    self.carriers.add(vertex)
            assert sweep is not None
            reads[sweep].update(own)
            read.update(own)
            self._edges[sweep] += len(own)
            if sweep in self.carriers and (vertex in dividing or (vertex in divided and vertex != sweep)):
                divided.update(own)
                self._dividing.add(sweep)
            for operand in own:
                sweep_of[operand] = sweep if sweep_of.get(operand, sweep) == sweep else _SHARED
        # By sweep, in ascending order: the carriers and variables at which it ends.
        self._ends = {at: {one for one in reads[at] if one < 0 or one in reads} for at in reversed(reads)}

    def work(self) -> Iterator[int]:
        """Count the products of a partial and a tangent."""
        for sweep, ends in self._ends.items():
            parts = [self._columns.get(end, [end]) for end in ends]
            yield sum(map(len, parts))
            self._columns[sweep] = set[int]().union(*parts)

    def eliminate(self, candidates: Collection[int]) -> None:
        """Drop each carrier that costs more than if the sweeps that end there went on (vertex elimination).

        In a Hessian, many adjoints are multiples of one that depends on all variables. Only that one stays.
        """
        if not candidates:
            return
        ends, edges, readers = self._ends, self._edges, defaultdict[int, set[int]](set)
        for sweep, own in ends.items():
            for end in own:
                readers[end].add(sweep)

        def products(vertices: Iterable[int]) -> int:
            return sum([len(self._columns[vertex]) if vertex >= 0 else 1 for vertex in vertices])

        for carrier in sorted(candidates):
            own, sweeps = ends[carrier], readers[carrier]
            if carrier in self._dividing and not self._dividing.isdisjoint(sweeps):
                continue
            saved = products(own) + len(sweeps) * products([carrier])
            added = (len(sweeps) - 1) * edges[carrier] * _PRODUCTS_PER_EDGE
            for sweep in sweeps:
                added += products(own - ends[sweep]) if added < saved else 0
            if added >= saved:
                continue
            self.carriers.remove(carrier)
            for end in own:
                readers[end].remove(carrier)
                readers[end] |= sweeps
            for sweep in sweeps:
                ends[sweep].remove(carrier)
                ends[sweep] |= own
                edges[sweep] += edges[carrier]
            if carrier in self._dividing:
                self._dividing |= sweeps & self.carriers


def _reverse_work(operands: Operands, outputs: Sequence[int], univariate: Collection[int]) -> Iterator[int]:
    """Count the products of a partial and an adjoint."""
    rows = {output: {output} for output in outputs}
    for vertex, own in operands.items():
        reaching = rows.pop(vertex, set())
        if vertex in univariate:
            yield len(reaching) + 2 * len(own)
            continue
        yield len(reaching) * len(own)
        for operand in own:
            if operand >= 0:
                rows.setdefault(operand, set()).update(reaching)
