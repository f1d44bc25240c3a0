"""Divisions by the same value, or by its powers, share one reciprocal. A lone division stays."""

from collections import Counter

from ..ir import Builder, Constant, Op, Program
from .rewriting import rewrite
from .sensitivity import must_keep_rounding

# Each factor brings a reciprocal's rounding error with it.
_MOST_FACTORS = 4
_ONE = Constant.of(1)


def share_reciprocals(program: Program) -> Program:
    nodes, fixed = program.nodes, must_keep_rounding(program)
    denominators = {
        position: node.args[1]
        for position, node in enumerate(nodes)
        if node.op is Op.DIV and position not in fixed
    }
    factors = _factorize(program)
    # Split a denominator only into values that need a reciprocal anyway, so divisions never multiply.
    inverted = {factors[d][0] for d in denominators.values() if len(set(factors[d])) == 1}
    divisors = {
        position: set(factors[d]) if inverted.issuperset(factors[d]) else {d}
        for position, d in denominators.items()
    }
    sharers = Counter(divisor for group in divisors.values() for divisor in group)
    if sharers.total() == len(sharers):
        return program

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if all(sharers[divisor] == 1 for divisor in divisors.get(position, ())):
            return None
        numerator, denominator = nodes[position].args
        # Multiply the reciprocals as the denominator multiplies its factors: another order may overflow.
        parts = [denominator]
        for part in parts:
            parts += () if part in divisors[position] else nodes[part].args
        inverse: dict[int, int] = {}
        for part in sorted(parts):
            if part in divisors[position]:
                inverse[part] = builder.apply(Op.DIV, builder.constant(1), moved[part])
            else:
                inverse[part] = builder.apply(Op.MUL, *(inverse[arg] for arg in nodes[part].args))
        if nodes[numerator].constant == _ONE:
            return inverse[denominator]
        return builder.apply(Op.MUL, moved[numerator], inverse[denominator])

    return rewrite(program, rule)


def _factorize(program: Program) -> list[tuple[int, ...]]:
    """For each node, the positions of its factors, repeats included."""
    factors: list[tuple[int, ...]] = []
    for position, node in enumerate(program.nodes):
        joined = factors[node.args[0]] + factors[node.args[1]] if node.op is Op.MUL else ()
        factors.append(joined if 0 < len(joined) <= _MOST_FACTORS else (position,))
    return factors
