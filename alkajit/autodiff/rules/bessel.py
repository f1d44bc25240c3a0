"""Derivatives of Bessel and Airy functions (DLMF 10.6, 10.29, 10.51)."""

from alkajit.ir import Op, Term
from .toolkit import Partial, Rule, refused, weighted


def _is_direct(order: Term, x: Term) -> Term:
    """Whether to differentiate by the recurrence with order/x, saving a call and the rounding of order-1."""
    return x.lift(1).below(abs(x)) | ((abs(order) < 1) & ~order.equals(0))


def _cylinder(op: Op, of_lower: int, of_higher: int) -> Partial:
    def partial(value: Term, order: Term, x: Term) -> Term:
        lower, higher = (order - 1).apply(op, x) * of_lower, (order + 1).apply(op, x) * of_higher
        return _is_direct(order, x).choose(order / x * value + higher, (lower + higher) * 0.5)

    return partial


def _spherical(op: Op) -> Partial:
    def partial(value: Term, n: Term, x: Term) -> Term:
        lower, higher = (n - 1).apply(op, x), (n + 1).apply(op, x)
        mean = (weighted(n, lower) - weighted(n + 1, higher)) / (2 * n + 1)
        return _is_direct(n, x).choose(n / x * value - higher, mean)

    return partial


def _of_first_order(zeroth: Op, general: Op, sign: int) -> Rule:
    def partial(value: Term, x: Term) -> Term:
        below = x.apply(zeroth)
        return abs(x).below(1).choose((below + x.lift(2).apply(general, x) * sign) * 0.5, below - value / x)

    return (partial,)


RULES: dict[Op, Rule] = {
    Op.BESSEL_J0: (lambda r, x: -x.apply(Op.BESSEL_J1),),
    Op.BESSEL_Y0: (lambda r, x: -x.apply(Op.BESSEL_Y1),),
    Op.BESSEL_I0: (lambda r, x: x.apply(Op.BESSEL_I1),),
    Op.BESSEL_K0: (lambda r, x: -x.apply(Op.BESSEL_K1),),
    Op.BESSEL_J1: _of_first_order(Op.BESSEL_J0, Op.BESSEL_J, -1),
    Op.BESSEL_Y1: (lambda r, x: x.apply(Op.BESSEL_Y0) - r / x,),
    Op.BESSEL_I1: _of_first_order(Op.BESSEL_I0, Op.BESSEL_I, 1),
    Op.BESSEL_K1: (lambda r, x: -x.apply(Op.BESSEL_K0) - r / x,),
    Op.BESSEL_J: (refused("besselj", "order"), _cylinder(Op.BESSEL_J, 1, -1)),
    Op.BESSEL_Y: (refused("bessely", "order"), _cylinder(Op.BESSEL_Y, 1, -1)),
    Op.BESSEL_I: (refused("besseli", "order"), _cylinder(Op.BESSEL_I, 1, 1)),
    Op.BESSEL_K: (refused("besselk", "order"), _cylinder(Op.BESSEL_K, -1, -1)),
    Op.SPHERICAL_J: (refused("hn1, hn2 or jn", "order"), _spherical(Op.SPHERICAL_J)),
    Op.SPHERICAL_Y: (refused("hn1, hn2 or yn", "order"), _spherical(Op.SPHERICAL_Y)),
    Op.AIRY_AI: (lambda r, x: x.apply(Op.AIRY_AI_PRIME),),
    Op.AIRY_BI: (lambda r, x: x.apply(Op.AIRY_BI_PRIME),),
    Op.AIRY_AI_PRIME: (lambda r, x: x * x.apply(Op.AIRY_AI),),
    Op.AIRY_BI_PRIME: (lambda r, x: x * x.apply(Op.AIRY_BI),),
}
