"""Small whole and half powers become multiplications, which all powers of one base share."""

from ..ir import Builder, Op, Program
from .rewriting import corrected, rewrite
from .sensitivity import must_keep_rounding

# Squaring doubles the error so far. Up to this degree it stays within 4 times that of pow.
_LARGEST_PLAIN_DEGREE = 6
LARGEST_DEGREE = 64  # past it, pow is no slower


def multiply_out_powers(program: Program, sensitive_only: bool = False) -> Program:
    """A power that must keep its rounding is rounded once, as pow is not: floor(3**3) has to be 27."""
    if all(node.op is not Op.POW for node in program.nodes):
        return program
    fixed = must_keep_rounding(program)

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        node = program.nodes[position]
        if node.op is not Op.POW or (exponent := program.nodes[node.args[1]].constant) is None:
            return None
        if sensitive_only and position not in fixed:
            return None
        degree, fraction = divmod(float(exponent), 1)
        if not 1 <= degree <= LARGEST_DEGREE or fraction not in ((0,) if position in fixed else (0, 0.5)):
            return None
        base = moved[node.args[0]]
        whole = whole_power(builder, base, int(degree), position in fixed)
        return builder.apply(Op.MUL, whole, builder.apply(Op.SQRT, base)) if fraction else whole

    return rewrite(program, rule)


def whole_power(builder: Builder, base: int, degree: int, round_once: bool = False) -> int:
    """By squaring, from the highest bit of `degree` down."""
    assert degree > 0
    apply = builder.apply
    result = base
    excess: int | None = None  # how far rounding has put `result` above the true power
    for step in f"{degree:b}"[1:].replace("1", "0*"):
        factor = base if step == "*" else result
        product = apply(Op.MUL, result, factor)
        if round_once or degree > _LARGEST_PLAIN_DEGREE:
            rounding = apply(Op.FMA, apply(Op.NEG, result), factor, product)
            slope = base if step == "*" else apply(Op.ADD, result, result)
            excess = rounding if excess is None else apply(Op.MULADD, excess, slope, rounding)
        result = product
    if excess is None:
        return result
    return corrected(builder, result, apply(Op.ADD, result, apply(Op.NEG, excess)))
