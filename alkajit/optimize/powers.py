"""Expands small integer powers into multiplications, which all powers of one base have in common."""

from collections.abc import Sequence

from alkajit.ir import Builder, Constant, Op, Program, Term
from alkajit.ir.analysis.sensitivity import must_keep_rounding
from alkajit.ir.constants import MAX_DEGREE
from .rewriting import refined_unless_nan, rewrite

# Each squaring doubles the error. Up to this degree it stays within 4 times that of pow.
_MAX_UNCOMPENSATED_DEGREE = 6
_ROOTS = {Constant.ratio(1, degree): degree for degree in range(3, MAX_DEGREE + 1)}


def round_powers_once(program: Program) -> Program:
    """Round integer powers once where their rounding matters, which pow does not: floor(3**3) must be 27.

    Likewise a root whose true value is an integer gives that integer: floor(cbrt(1000)) must be 10.
    """
    if not (found := program.positions(Op.POW)):
        return program
    nodes, no_reassoc = program.nodes, must_keep_rounding(program)
    powers = {at: nodes[at].args for at in found if at in no_reassoc}

    def rule(position: int, new: Sequence[Term]) -> Term | None:
        base, exponent = new[powers[position][0]], nodes[powers[position][1]].constant
        if exponent is None:
            return None
        if exponent in _ROOTS:
            root = base.apply(Op.POW, exponent)
            nearest = (root + 0.5).apply(Op.FLOOR)
            return base.equals(_rounded_once(nearest, _ROOTS[exponent])).choose(nearest, root)
        degree = float(exponent)
        return _rounded_once(base, int(degree)) if degree in range(1, MAX_DEGREE + 1) else None

    return rewrite(program, powers, rule)


def _rounded_once(base: Term, degree: int) -> Term:
    return Term(base.builder, integer_power(base.builder, base.position, degree, round_once=True))


def integer_power(builder: Builder, base: int, degree: int, round_once: bool = False) -> int:
    """Emit base**degree by squaring. For a high degree or `round_once`, also correct its rounding errors."""
    assert degree > 0
    apply, result = builder.apply, base
    if degree == 2 and not round_once:
        return apply(Op.MUL, base, base)
    excess: int | None = None  # how far rounding has put `result` above the true power
    # Each further bit squares, and a 1 then multiplies by the base.
    for step in f"{degree:b}"[1:].replace("1", "0*"):
        factor = base if step == "*" else result
        product = apply(Op.MUL, result, factor)
        if round_once or degree > _MAX_UNCOMPENSATED_DEGREE:
            rounding = apply(Op.FMA, apply(Op.NEG, result), factor, product)
            derivative = base if step == "*" else apply(Op.ADD, result, result)
            excess = rounding if excess is None else apply(Op.MULADD, excess, derivative, rounding)
        result = product
    if excess is None:
        return result
    return refined_unless_nan(apply, result, apply(Op.ADD, result, apply(Op.NEG, excess)))
