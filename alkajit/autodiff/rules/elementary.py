"""The table of derivative rules, with those of the elementary operations."""

import math
from collections.abc import Sequence

from alkajit.ir import Op, Term
from . import special
from .toolkit import Rule, gaussian, is_zero

PIECEWISE_CONSTANT = frozenset({Op.FLOOR, Op.CEIL, Op.UNIT_SCALE, Op.PLACEHOLDER})


def _sign(x: Term) -> Term:
    return x.lift(0).below(x).choose(1, x.below(0).choose(-1, x * 0))


def _tie(x: Term, y: Term) -> Term:
    return (x.below(y) | y.below(x)).choose(1, 0.5)


def _by_base(_: Term, x: Term, y: Term) -> Term:
    if y.is_constant(0) or y.is_constant(1):
        return y
    if y.is_constant(1.5):
        return y * x.apply(Op.SQRT)
    if y.constant is not None:
        return y * (x if y.is_constant(2) else x.apply(Op.POW, y - 1))
    return is_zero(abs(x) + abs(y)).choose(0, y * x.apply(Op.POW, y - 1))


def _by_exponent(order: int, x: Term, y: Term) -> Term:
    """The derivative of x**y by y, of this order. At x = 0 it is 0 for a positive y, though log(x) is not."""
    value = math.prod([x.apply(Op.LOG)] * order, start=x.apply(Op.POW, y))
    if not order:
        return value
    return (is_zero(x) & y.lift(0).below(y)).choose(0, value).with_derivative([x, y], _of_by_exponent, order)


def _of_by_exponent(order: int, index: int, operands: Sequence[Term]) -> Term:
    x, y = operands
    if index:
        return _by_exponent(order + 1, x, y)
    return y * _by_exponent(order, x, y - 1) + order * _by_exponent(order - 1, x, y - 1)


def _over_squares(numerator: Term, x: Term, y: Term) -> Term:
    """numerator / (x**2 + y**2), where the squares may be out of range."""
    scale = x.apply(Op.UNIT_SCALE, y)
    x, y = x * scale, y * scale
    return numerator * scale / (x * x + y * y) * scale


def _sech_squared(x: Term) -> Term:
    """The derivative of tanh. Unlike 1 - tanh(x)**2, it keeps its digits where x is large."""
    sech = 1 / x.apply(Op.COSH)
    return (sech * sech).with_derivative([x], _of_sech_squared)


def _of_sech_squared(index: int, operands: Sequence[Term]) -> Term:
    return -2 * operands[index].apply(Op.TANH) * _sech_squared(operands[index])


_PRODUCT_AND_SUM: Rule = (lambda r, a, b, c: b, lambda r, a, b, c: a, lambda *_: 1)
_REMAINDER: Rule = (lambda *_: 1, lambda r, a, b: -((a - r) / b + 0.5).apply(Op.FLOOR))

RULES: dict[Op, Rule] = {
    Op.NEG: (lambda *_: -1,),
    Op.ADD: (lambda *_: 1,) * 2,
    Op.MUL: (lambda r, a, b: b, lambda r, a, b: a),
    Op.DIV: (lambda r, a, b: 1 / b,),  # `quotients` has the partial by the divisor
    Op.NORMAL_DIV: (lambda r, a, b: 1 / b, lambda r, a, b: -r / b),
    Op.FMA: _PRODUCT_AND_SUM,
    Op.MULADD: _PRODUCT_AND_SUM,
    Op.ABS: (lambda r, x: _sign(x),),
    Op.SQRT: (lambda r, x: 0.5 / r,),
    Op.RSQRT: (lambda r, x: -0.5 * r / x,),
    Op.MIN: (lambda r, a, b: _tie(a, b),) * 2,
    Op.MAX: (lambda r, a, b: _tie(a, b),) * 2,
    Op.MOD: _REMAINDER,
    Op.FMOD: _REMAINDER,
    Op.SELECT: (lambda *_: 1,) * 3,
    Op.POW: (_by_base, lambda r, x, y: _by_exponent(1, x, y)),
    Op.EXP: (lambda r, x: r,),
    Op.EXP2: (lambda r, x: r * x.lift(2).apply(Op.LOG),),
    Op.EXPM1: (lambda r, x: x.apply(Op.EXP),),
    Op.LOG: (lambda r, x: 1 / x,),
    Op.LOG2: (lambda r, x: 1 / x.lift(2).apply(Op.LOG) / x,),
    Op.LOG10: (lambda r, x: 1 / x.lift(10).apply(Op.LOG) / x,),
    Op.LOG1P: (lambda r, x: 1 / (1 + x),),
    Op.SIN: (lambda r, x: x.apply(Op.COS),),
    Op.COS: (lambda r, x: -x.apply(Op.SIN),),
    Op.TAN: (lambda r, x: 1 + r * r,),
    Op.ASIN: (lambda r, x: 1 / ((1 - x) * (1 + x)).apply(Op.SQRT),),
    Op.ACOS: (lambda r, x: -1 / ((1 - x) * (1 + x)).apply(Op.SQRT),),
    Op.ATAN: (lambda r, x: 1 / (1 + x * x),),
    Op.ATAN2: (lambda r, y, x: _over_squares(x, x, y), lambda r, y, x: -_over_squares(y, x, y)),
    Op.HYPOT: (
        lambda r, x, y: (x / r).patched(is_zero(r), 0),
        lambda r, x, y: (y / r).patched(is_zero(r), 0),
    ),
    Op.SINH: (lambda r, x: x.apply(Op.COSH),),
    Op.COSH: (lambda r, x: x.apply(Op.SINH),),
    Op.TANH: (lambda r, x: _sech_squared(x),),
    Op.ASINH: (lambda r, x: 1 / x.apply(Op.HYPOT, 1),),
    Op.ACOSH: (lambda r, x: 1 / ((x - 1).apply(Op.SQRT) * (x + 1).apply(Op.SQRT)),),
    Op.ATANH: (lambda r, x: 1 / ((1 - x) * (1 + x)),),
    Op.ERF: (lambda r, x: gaussian(x),),
    Op.ERFC: (lambda r, x: -gaussian(x),),
    Op.GAMMA: (lambda r, x: r * x.apply(Op.DIGAMMA),),
    **special.RULES,
}


def partial_derivative(term: Term, operand: int) -> Term:
    """The derivative of a term by its operand of this index."""
    partial = RULES[term.node.op][operand]
    assert partial
    return term.lift(partial(term, *term.operands))


def activity_mask(term: Term, operand: int) -> Term | None:
    """The condition under which an operand affects the result, or None if it always does."""
    op, operands = term.node.op, term.operands
    if op is Op.SELECT:
        return operands[0] if operand == 1 else ~operands[0]
    if op in (Op.MIN, Op.MAX):
        own, other = operands[operand], operands[1 - operand]
        return ~(other.below(own) if op is Op.MIN else own.below(other))
    return None
