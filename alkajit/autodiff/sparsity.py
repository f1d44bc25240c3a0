"""Chooses between forward and reverse mode for a Jacobian, by counting each one's work from the sparsity.

Both modes are sparse: a node takes part only in the columns that it depends on, or in the rows that depend on
it. Any colouring of the columns or rows would have to give those distinct colours, so none does less work.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from alkajit.ir.analysis.reach import reached
from alkajit.support.limits import OPERATIONS
from .partials import is_reciprocal
from .reverse import Graph, Vertex

# Here a vertex is one number: 2*position for a node, and one more for its logarithm. Variables are negative.
Operands = Mapping[int, Sequence[int]]  # by vertex, in descending order
_SHARED = None
_EDGES_PER_OPERATION = 8  # generously, since a partial of 1 takes none


def choose_carriers(graph: Graph, positions: Sequence[int]) -> list[Vertex]:
    """The vertices that get tangents in the cheaper mode. Reverse sweeps cover the others.

    In forward mode they are those that several sweeps would reach. In either mode, they include the nodes
    that depend on one variable, whose single tangent costs no more than an adjoint.
    """
    outputs = [2 * position for position in positions]
    operands, dividing = _operands(graph, outputs)
    univariate = _univariate(operands)
    carriers, reads = _forward_plan(operands, outputs, univariate, dividing)
    counts = _forward_work(reads), _reverse_work(operands, outputs, univariate)
    # The counts advance in step, since finishing the worse one may take quadratic time.
    totals = [sum(map(len, operands.values())), 0]
    while (work := next(counts[mode := totals.index(min(totals))], None)) is not None:
        totals[mode] += work
        OPERATIONS.check(min(totals) / _EDGES_PER_OPERATION, "the derivative")
    return [(vertex // 2, bool(vertex % 2)) for vertex in (univariate if mode else carriers)]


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


def _forward_plan(
    operands: Operands, outputs: Sequence[int], univariate: Collection[int], dividing: Collection[int]
) -> tuple[set[int], dict[int, set[int]]]:
    """Forward mode's carriers, and for each of those and each output, the carriers and variables it reads."""
    sweep_of: dict[int, int | None] = dict.fromkeys(outputs, _SHARED)  # the one sweep that reaches a node
    carriers, reads, read, divided = set[int](), dict[int, set[int]](), set[int](), set[int]()
    for vertex, own in operands.items():
        # A carrier's sweep divides only once: the partial 1/u**2 may overflow where the tangent does not.
        divides_again = vertex in divided and vertex in dividing
        if (sweep := sweep_of[vertex]) is _SHARED or vertex in univariate or divides_again:
            sweep = vertex
            reads[vertex] = set()
            if vertex in read:
                carriers.add(vertex)
        assert sweep is not None
        reads[sweep].update(own)
        read.update(own)
        if sweep in carriers and (vertex in dividing or (vertex in divided and vertex != sweep)):
            divided.update(own)
        for operand in own:
            sweep_of[operand] = sweep if sweep_of.get(operand, sweep) == sweep else _SHARED
    return carriers, {at: {one for one in own if one < 0 or one in reads} for at, own in reads.items()}


def _forward_work(reads: Mapping[int, set[int]]) -> Iterator[int]:
    """Count the products of a partial and a tangent."""
    columns: dict[int, set[int]] = {}
    for vertex in reversed(list(reads)):
        parts = [columns.get(operand, [operand]) for operand in reads[vertex]]
        yield sum(map(len, parts))
        columns[vertex] = set[int]().union(*parts)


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
