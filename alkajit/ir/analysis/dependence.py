"""What each node's value depends on, as a set of bits."""

from collections.abc import Callable

from alkajit.ir.loops import Loop
from alkajit.ir.ops import Op
from alkajit.ir.program import Program


def dependences(program: Program, of_input: Callable[[int], int], input_bits: int) -> list[int]:
    """By position. Above the inputs' bits, there is one for each loop that the node must stay inside."""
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
