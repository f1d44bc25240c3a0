"""Small whole powers become multiplications, which all powers of one base share."""

from alkajit.ir import Builder, Constant, Op, Program, Term
from alkajit.ir.analysis.sensitivity import must_keep_rounding
from .rewriting import corrected, rewrite

# Squaring doubles the error so far. Up to this degree it stays within 4 times that of pow.
_LARGEST_PLAIN_DEGREE = 6
LARGEST_DEGREE = 64  # past it, pow is no slower
_ROOTS = {Constant.ratio(1, degree): degree for degree in range(3, LARGEST_DEGREE + 1)}


def round_powers_once(program: Program) -> Program:
    """A whole power that must keep its rounding is rounded once, as pow is not: floor(3**3) has to be 27.

    Likewise a root that is whole comes out whole: floor(cbrt(1000)) has to be 10.
    """
    if all(node.op is not Op.POW for node in program.nodes):
        return program
    fixed = must_keep_rounding(program)

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        node = program.nodes[position]
        exponent = program.nodes[node.args[1]].constant if node.op is Op.POW and position in fixed else None
        if exponent is not None and exponent in _ROOTS:
            return _root(Term(builder, moved[node.args[0]]), exponent).position
        if exponent is None or not float(exponent).is_integer() or not 1 <= float(exponent) <= LARGEST_DEGREE:
            return None
        return whole_power(builder, moved[node.args[0]], int(float(exponent)), round_once=True)

    return rewrite(program, rule)


def _root(base: Term, exponent: Constant) -> Term:
    root = base.apply(Op.POW, exponent)
    whole = (root + 0.5).apply(Op.FLOOR)
    power = whole_power(base.builder, whole.position, _ROOTS[exponent], round_once=True)
    return base.equals(Term(base.builder, power)).choose(whole, root)


def whole_power(builder: Builder, base: int, degree: int, round_once: bool = False) -> int:
    """By squaring, from the highest bit of `degree` down."""
    assert degree > 0
    apply = builder.apply
    result = base
    excess: int | None = None  # how far rounding has put `result` above the true power
    # Each further bit squares, and a 1 then multiplies by the base.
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
