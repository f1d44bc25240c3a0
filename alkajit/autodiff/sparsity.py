"""Chooses between forward and reverse mode for a Jacobian, by counting each one's work from the sparsity.

Both modes are sparse: a node takes part only in the columns that it depends on, or in the rows that depend on
it. Any colouring of the columns or rows would have to give those distinct colours, so none does less work.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from alkajit.ir.analysis.reach import reached
from alkajit.support.limits import OPERATIONS
from .reverse import Graph

Operands = Mapping[int, Sequence[int]]  # by position, in descending order. Variables are negative.
_SHARED = None
_EDGES_PER_OPERATION = 8  # generously, since a partial of 1 takes none


def choose_carriers(graph: Graph, outputs: Sequence[int]) -> Collection[int]:
    """The nodes that get tangents in the cheaper mode. Reverse sweeps cover the others.

    In forward mode they are those that several sweeps would reach. In either mode, they include the nodes
    that depend on one variable, whose single tangent costs no more than an adjoint.
    """
    operands = _operands(graph, outputs)
    univariate = _univariate(operands)
    carriers, reads = _forward_plan(operands, outputs, univariate)
    counts = _forward_work(reads), _reverse_work(operands, outputs, univariate)
    # The counts advance in step, since finishing the worse one may take quadratic time.
    totals = [sum(map(len, operands.values())), 0]
    while (work := next(counts[mode := totals.index(min(totals))], None)) is not None:
        totals[mode] += work
        OPERATIONS.check(min(totals) / _EDGES_PER_OPERATION, "the derivative")
    return univariate if mode else carriers


def _operands(graph: Graph, outputs: Sequence[int]) -> Operands:
    found: dict[int, list[int]] = {}

    def visit(position: int) -> list[int]:
        own = found[position] = []
        for edge in graph(position, False):
            own += (
                [inner.operand for inner in graph(edge.operand, True)]
                if edge.is_logarithmic
                else [edge.operand]
            )
        return [operand for operand in own if operand >= 0]

    reached(outputs, visit)
    return dict(sorted(found.items(), reverse=True))


def _univariate(operands: Operands) -> set[int]:
    """The nodes that depend on one variable, or on none."""
    variables: dict[int, set[int]] = {}
    for position in reversed(list(operands)):
        if all(operand < 0 or operand in variables for operand in operands[position]):
            own = set[int]().union(*[variables.get(operand, [operand]) for operand in operands[position]])
            if len(own) <= 1:
                variables[position] = own
    return set(variables)


def _forward_plan(
    operands: Operands, outputs: Sequence[int], univariate: Collection[int]
) -> tuple[set[int], dict[int, set[int]]]:
    """Forward mode's carriers, and for each of those and each output, the carriers and variables it reads."""
    sweep_of: dict[int, int | None] = dict.fromkeys(outputs, _SHARED)  # the one sweep that reaches a node
    carriers, reads, read = set[int](), dict[int, set[int]](), set[int]()
    for position, own in operands.items():
        if (sweep := sweep_of[position]) is _SHARED or position in univariate:
            sweep = position
            reads[position] = set()
            if position in read:
                carriers.add(position)
        assert sweep is not None
        reads[sweep].update(own)
        read.update(own)
        for operand in own:
            sweep_of[operand] = sweep if sweep_of.get(operand, sweep) == sweep else _SHARED
    return carriers, {at: {one for one in own if one < 0 or one in reads} for at, own in reads.items()}


def _forward_work(reads: Mapping[int, set[int]]) -> Iterator[int]:
    """Count the products of a partial and a tangent."""
    columns: dict[int, set[int]] = {}
    for position in reversed(list(reads)):
        parts = [columns.get(operand, [operand]) for operand in reads[position]]
        yield sum(map(len, parts))
        columns[position] = set[int]().union(*parts)


def _reverse_work(operands: Operands, outputs: Sequence[int], univariate: Collection[int]) -> Iterator[int]:
    """Count the products of a partial and an adjoint."""
    rows = {output: {output} for output in outputs}
    for position, own in operands.items():
        reaching = rows.pop(position, set())
        if position in univariate:
            yield len(reaching) + 2 * len(own)
            continue
        yield len(reaching) * len(own)
        for operand in own:
            if operand >= 0:
                rows.setdefault(operand, set()).update(reaching)
