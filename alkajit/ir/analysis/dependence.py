"""Dependence analysis: the inputs and loops that each node depends on."""

from collections.abc import Callable

from alkajit.ir.loops import Loop
from alkajit.ir.ops import Op
from alkajit.ir.program import Program


def dependences(program: Program, of_input: Callable[[int], int], input_bits: int) -> list[int]:
    """For each node, a bit mask of the inputs and the enclosing loops that it depends on.

    `of_input` maps an input's number to its bits, within the low `input_bits`. Each loop has a bit above
    those.
    """
    masks: list[int] = []
    for node in program.nodes:
        bits = 0
        if node.op is Op.INPUT:
            bits = of_input(node.number)
        elif node.op is Op.COUNTER:
            bits = 1 << input_bits + node.number
        for arg in node.args:
            bits |= masks[arg]
        masks.append(bits & ~masks[Loop.of(node.args).counter] if node.op is Op.LOOP else bits)
    return masks
