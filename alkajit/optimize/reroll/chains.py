"""Finds the chains of additions that make up long sums."""

from alkajit.ir import Op, Program


def sum_chains(program: Program, min_length: int) -> list[list[int]]:
    """List each sum ((a + b) + c) + ... of so many additions, as the positions of a + b, a + b + c, ..."""
    nodes, uses, add = program.nodes, program.use_counts, Op.ADD
    chains: dict[int, list[int]] = {}  # by the last sum
    joinable = [0] * len(nodes)  # the length of the chain that ends in each node, if it has no other use
    for position in program.positions(Op.ADD, Op.MULADD):
        op, args, _, _ = nodes[position]
        so_far = args[0] if op is add and joinable[args[0]] >= joinable[args[1]] else args[-1]
        chains[position] = chain = chains.pop(so_far) if joinable[so_far] else []
        chain.append(position)
        if uses[position] == 1:
            joinable[position] = len(chain)
    return [chain for chain in chains.values() if len(chain) >= min_length]
