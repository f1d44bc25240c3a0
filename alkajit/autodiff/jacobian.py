"""Sparse Jacobians, of a linearisation and of a finished program."""

from collections.abc import Sequence

from alkajit.ir import Builder, Program, Term
from alkajit.ir.checkpoints import Phase, checkpoint
from .forward import Row, Tangent, forward_sweep
from .linearization import Linearization
from .partials import EdgePartial
from .sparsity import choose_carriers


def sparse_jacobian(linearization: Linearization, rows: Sequence[Row]) -> list[dict[int, Tangent]]:
    """Find each row's structural nonzeros, by variable, in the mode that takes less work."""
    carriers = choose_carriers(linearization.edges, [row.output.position for row in rows])
    return forward_sweep(linearization.edges, rows, carriers)


def jacobian(program: Program, inputs: Sequence[int]) -> Program:
    """Build the program for the Jacobian of the outputs with respect to these real inputs, row-major.

    `program` must still have its custom derivatives. The result has them too, and can be differentiated
    again.
    """
    builder, moved = Builder(), list[int]()
    for node in program.nodes:
        moved.append(builder.copy(node, [moved[arg] for arg in node.args]))
    outputs = [Term(builder, moved[output]) for output in program.outputs]
    linearization = Linearization(outputs, inputs, lambda read: [EdgePartial(-1 - read.node.number)])
    rows = sparse_jacobian(linearization, [Row(output, output.lift(1)) for output in linearization.outputs])
    zero = Tangent(outputs[0].lift(0))
    entries = [row.get(-1 - number, zero).masked().position for row in rows for number in inputs]
    result = builder.finish_differentiable(entries, program.n_inputs, program.nonnegative_inputs)
    return checkpoint(result, Phase.SOURCE, "jacobian")
