"""Takes the loops that are the same at every point out of a program, so that a call runs them once."""

from collections.abc import Container

from ..ir import Builder, Op, Program


def split_off_loops(program: Program, uniform_inputs: Container[int]) -> tuple[Program, Program] | None:
    """The loops, and the rest, whose inputs after the program's own are the loops' outputs."""
    varying: set[int] = set()
    counters: list[int] = []  # by position: a bit for each loop that the node must stay inside
    whole, rest = Builder(), Builder()
    in_whole: list[int] = []
    in_rest: list[int] = []
    results: list[int] = []
    for position, node in enumerate(program.nodes):
        bits = 1 << node.number if node.op is Op.COUNTER else 0
        for arg in node.args:
            bits |= counters[arg]
        counters.append(bits & ~counters[node.args[0]] if node.op is Op.LOOP else bits)
        if (node.op is Op.INPUT and node.number not in uniform_inputs) or not varying.isdisjoint(node.args):
            varying.add(position)
        in_whole.append(whole.copy(node, [in_whole[arg] for arg in node.args]))
        if node.op is Op.RESULT and position not in varying and not counters[position]:
            in_rest.append(rest.input(program.n_inputs + len(results)))
            results.append(in_whole[position])
        else:
            in_rest.append(rest.copy(node, [in_rest[arg] for arg in node.args]))
    if not results:
        return None
    outputs = [in_rest[output] for output in program.outputs]
    return whole.finish(results, program.n_inputs), rest.finish(outputs, program.n_inputs + len(results))
