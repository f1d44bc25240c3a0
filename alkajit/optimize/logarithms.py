"""Real powers of one base share its logarithm: x**c = exp(c*log(x)), and exp is far cheaper than pow.

Taken literally, that loses a bit for every doubling of c*log(x). So only the fraction of c goes this
way, and the rounding errors of the logarithm and of the product are recovered and put back.
"""

import math
from collections import Counter

from ..ir import Builder, Op, Program
from .rewriting import corrected, rewrite
from .sensitivity import must_keep_rounding

# The whole part adds its own rounding. Below this, the sum stays within 4 times the error of pow.
_EXPONENT_BOUND = 4


def share_logarithms(program: Program) -> Program:
    fixed = must_keep_rounding(program)
    powers = {
        position: (node.args[0], node.args[1], math.trunc(float(exponent)))
        for position, node in enumerate(program.nodes)
        if node.op is Op.POW and position not in fixed
        if (exponent := program.nodes[node.args[1]].constant) is not None
        if abs(float(exponent)) < _EXPONENT_BOUND and not (2 * float(exponent)).is_integer()
    }
    sharers = Counter(base for base, _, _ in powers.values())
    if len(sharers) == len(powers):
        return program

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if position not in powers or sharers[powers[position][0]] == 1:
            return None
        base, exponent, whole = powers[position]
        fraction = builder.apply(Op.ADD, moved[exponent], builder.constant(-whole))
        result = _fractional_power(builder, moved[base], fraction)
        if not whole:
            return result
        size = builder.apply(Op.ABS, moved[base])  # an odd power of -0.0 would flip the result's sign
        whole_power = builder.apply(Op.POW, size, builder.constant(abs(whole)))
        return builder.apply(Op.MUL if whole > 0 else Op.DIV, result, whole_power)

    return rewrite(program, rule)


def _fractional_power(builder: Builder, base: int, exponent: int) -> int:
    apply = builder.apply
    log = apply(Op.LOG, base)
    near_base = apply(Op.EXP, log)
    log_error = apply(Op.DIV, apply(Op.ADD, base, apply(Op.NEG, near_base)), near_base)
    product = apply(Op.MUL, exponent, log)
    error = apply(Op.MULADD, exponent, log_error, apply(Op.FMA, exponent, log, apply(Op.NEG, product)))
    rough = apply(Op.EXP, product)
    return corrected(builder, rough, apply(Op.MULADD, rough, error, rough))
