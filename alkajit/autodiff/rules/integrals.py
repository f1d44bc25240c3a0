"""Derivatives of the incomplete functions, and of the exponential, trigonometric and error integrals."""

import math

from alkajit.ir import Op, Term
from .toolkit import Partial, Rule, gaussian, is_zero, refused, series

_QUOTIENT_TERMS = 10
_MAX_LOGGED = 2**127  # so that an infinity's exponential wins against its power


def _exponential_over(exponent: Term, x: Term) -> Term:
    root = (exponent * 0.5).apply(Op.EXP)  # exp(exponent) overflows before the quotient does
    return root / x * root


def _over_x(odd: Op, sign: int) -> Rule:
    coefficients = [sign**k / math.factorial(2 * k + 1) for k in range(_QUOTIENT_TERMS)]
    return (lambda r, x: abs(x).below(1).choose(series(x * x, coefficients), x.apply(odd) / x),)


def _gamma_density(a: Term, x: Term, exponent: Term) -> Term:
    """x**(a - 1)*exp(exponent), as a single exp for x > 1, where either factor may over- or underflow."""
    far = ((a - 1) * x.apply(Op.MIN, _MAX_LOGGED).apply(Op.LOG) + exponent).apply(Op.EXP)
    return x.lift(1).below(x).choose(far, x.apply(Op.POW, a - 1) * exponent.apply(Op.EXP))


def _by_shape(*, is_upper: bool) -> Partial:
    """Make the rule for the derivative by a of the upper or lower incomplete gamma function of (a, x)."""

    def partial(_: Term, a: Term, x: Term) -> Term:  # by the tail away from the peak: the other cancels
        is_below = (a.lift(int(is_upper)).below(a) & x.below(a.apply(Op.MAX, 1))) | is_zero(x)
        tail = a.lift(1).apply(Op.GAMMA_TAIL, is_below.choose(-1, 1), a, x)
        rest = a.apply(Op.GAMMA) * a.apply(Op.DIGAMMA) - tail
        return is_below.choose(rest, tail) if is_upper else is_below.choose(tail, rest)

    return partial


def _tail_by_limit(_: Term, power: Term, side: Term, a: Term, x: Term) -> Term:
    return -side * _gamma_density(a, x, -x) * x.apply(Op.LOG).apply(Op.POW, power)


def _beta_density(a: Term, b: Term, x: Term) -> Term:
    of_rest = ((b - 1) * (-x).apply(Op.LOG1P)).apply(Op.EXP)
    return x.apply(Op.POW, a - 1) * abs(x).below(0.5).choose(of_rest, (1 - x).apply(Op.POW, b - 1))


def _regularized_density(a: Term, b: Term, x: Term) -> Term:
    """The beta distribution's density, computed so that it does not underflow when a and b are large."""
    plain, factor = _beta_density(a, b, x), (a + b - 1) / (a - 1) * ((a + b - 2) / (b - 1))
    are_large, is_inside = a.lift(2).below(a.apply(Op.MIN, b)), x.lift(0).below(x) & x.below(1)
    weight = (a - 1).apply(Op.BETA_WEIGHT, b - 1, x, 1 - x, 1, 1) * factor
    return (are_large & is_inside).choose(weight, (plain / a.apply(Op.BETA, b)).patched(is_zero(plain), 0))


def _between_limits(name: str, density: Partial) -> Rule:
    return (
        refused(name, "parameter a"),
        refused(name, "parameter b"),
        lambda r, a, b, start, end: -density(a, b, start),
        lambda r, a, b, start, end: density(a, b, end),
    )


def _inverse_gaussian(x: Term) -> Term:
    return (x * x).apply(Op.EXP) * (math.sqrt(math.pi) / 2)


RULES: dict[Op, Rule] = {
    Op.E1: (lambda r, x: -(-x).apply(Op.EXP) / x,),
    Op.EI: (lambda r, x: _exponential_over(x, x),),
    Op.LI: (lambda r, x: 1 / x.apply(Op.LOG),),
    Op.OFFSET_LI: (lambda r, x: 1 / x.apply(Op.LOG),),
    Op.SI: _over_x(Op.SIN, -1),
    Op.SHI: _over_x(Op.SINH, 1),
    Op.CI: (lambda r, x: x.apply(Op.COS) / x,),
    Op.CHI: (lambda r, x: x.apply(Op.COSH) / x,),
    Op.FRESNEL_S: (lambda r, x: (x * x * 0.5).apply(Op.SINPI),),
    Op.FRESNEL_C: (lambda r, x: (x * x * 0.5).apply(Op.COSPI),),
    Op.ERFI: (lambda r, x: (x * x).apply(Op.EXP) * (2 / math.sqrt(math.pi)),),
    Op.ERF_DIFFERENCE: (lambda r, x, y: -gaussian(x), lambda r, x, y: gaussian(y)),
    Op.ERFINV: (lambda r, x: _inverse_gaussian(r),),
    Op.ERFCINV: (lambda r, x: -_inverse_gaussian(r),),
    Op.ERF_DIFFERENCE_INVERSE: (
        lambda r, x, y: ((r - x) * (r + x)).apply(Op.EXP),
        lambda r, x, y: _inverse_gaussian(r),
    ),
    Op.LOWER_GAMMA: (_by_shape(is_upper=False), lambda r, a, x: _gamma_density(a, x, -x)),
    Op.UPPER_GAMMA: (_by_shape(is_upper=True), lambda r, a, x: -_gamma_density(a, x, -x)),
    Op.GAMMA_TAIL: (
        None,
        None,
        lambda r, power, side, a, x: (power + 1).apply(Op.GAMMA_TAIL, side, a, x),
        _tail_by_limit,
    ),
    Op.GROWING_GAMMA: (
        lambda *_: math.nan,  # a refusal would also take the derivative from the points that are real
        lambda r, a, x: _gamma_density(a, x, x),
    ),
    Op.EXPINT: (refused("expint", "order"), lambda r, n, x: -(n - 1).apply(Op.EXPINT, x)),
    Op.INCOMPLETE_BETA: _between_limits("betainc", _beta_density),
    Op.REGULARIZED_BETA: _between_limits("betainc_regularized", _regularized_density),
    Op.BETA_WEIGHT: (
        refused("betainc_regularized", "parameter a"),
        refused("betainc_regularized", "parameter b"),
        lambda r, a, b, x, y, *_: r / x * a,
        lambda r, a, b, x, y, *_: r / y * b,
    ),
}
