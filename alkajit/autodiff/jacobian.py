"""Differentiates a finished program."""

from collections.abc import Sequence

from alkajit.ir import Builder, Program, Term
from alkajit.ir.checkpoints import Phase, checkpoint
from .partials import EdgePartial
from .reverse import Reverse


def jacobian(program: Program, inputs: Sequence[int]) -> Program:
    """Build the program for the Jacobian of the outputs with respect to these real inputs, row-major.

    `program` must still have its custom derivatives. The result has them too, and can be differentiated
    again.
    """
    builder, moved = Builder(), list[int]()
    for node in program.nodes:
        moved.append(builder.copy(node, [moved[arg] for arg in node.args]))
    outputs = [Term(builder, moved[output]) for output in program.outputs]
    reverse = Reverse(outputs, inputs, lambda read: [EdgePartial(-1 - read.node.number)])
    rows = [reverse.pull_back([(output, output.lift(1))]) for output in reverse.outputs]
    entries = [outputs[0].lift(row.get(-1 - number, 0)).position for row in rows for number in inputs]
    result = builder.finish_differentiable(entries, program.n_inputs, program.nonnegative_inputs)
    return checkpoint(result, Phase.SOURCE, "jacobian")
