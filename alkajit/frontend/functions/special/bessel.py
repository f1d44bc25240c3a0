"""Bessel and Airy functions."""

import math
from collections.abc import Callable

from alkajit.autodiff.rules.elementary import partial_derivative
from alkajit.autodiff.rules.toolkit import refused
from alkajit.frontend.functions.complex_numbers import Complex, Number, choose
from alkajit.frontend.functions.custom_derivatives import with_complex_derivative
from alkajit.frontend.functions.spec import FunctionSpec, direct
from alkajit.ir import Op, Term
from alkajit.ir.analysis.ranges import ANY, NONNEGATIVE

_Real = Callable[[Term, Term], Term]


def _by_order(general: Op, zeroth: Op, first: Op) -> _Real:
    def real(order: Term, x: Term) -> Term:
        if order.is_constant(0) or order.is_constant(1):
            return x.apply(zeroth if order.is_constant(0) else first)
        return order.apply(general, x)

    return real


_j = _by_order(Op.BESSEL_J, Op.BESSEL_J0, Op.BESSEL_J1)
_y = _by_order(Op.BESSEL_Y, Op.BESSEL_Y0, Op.BESSEL_Y1)
_i = _by_order(Op.BESSEL_I, Op.BESSEL_I0, Op.BESSEL_I1)
_k = _by_order(Op.BESSEL_K, Op.BESSEL_K0, Op.BESSEL_K1)


def _half_turns(order: Term, x: Term, value: Term) -> Complex:
    """Multiply `value` by exp(I*pi*order) where x < 0. A zero part of that factor times infinity gives 0."""
    parts = (x < 0).choose(order.apply(Op.COSPI), 1), (x < 0).choose(order.apply(Op.SINPI), 0)
    real, imaginary = (part.equals(0).choose(0, part * value) for part in parts)
    return Complex(real, imaginary)


# The values on the cut (DLMF 10.11.1, 10.11.2, 10.34.1, 10.34.2).
def _continued_first(name: str, real: _Real) -> Callable[[Term, Term], Number]:
    def by_x(order: Term, x: Term) -> Complex:
        """Differentiate by x. At 0 this is the right-hand derivative, where abs(x) would give 0."""
        derivative = partial_derivative(real(order, (x < 0).choose(-x, x)), 1)
        return _half_turns(order, x, (x < 0).choose(-derivative, derivative))

    @with_complex_derivative(refused(name, "order"), by_x)
    def reflected(order: Term, x: Term) -> Complex:
        return _half_turns(order, x, real(order, abs(x)))

    def continued(order: Term, x: Term) -> Number:
        if order.constant is not None and order.constant.is_integer:
            return real(order, x)
        return reflected(order, x)

    return continued


def _with_recurrence(name: str, function: Callable[[Term, Term], Complex]) -> Callable[[Term, Term], Complex]:
    """Attach the derivative f'(n, x) = n/x * f(n, x) - f(n + 1, x) to a Bessel Y, K or Hankel function."""

    def by_x(order: Term, x: Term) -> Complex:
        return differentiable(order, x) * order / x - differentiable(order + 1, x)

    differentiable = with_complex_derivative(refused(name, "order"), by_x)(function)
    return differentiable


def _continued_y(order: Term, x: Term) -> Complex:
    jump = (x < 0).choose(2 * _half_turns(order, x, _j(order, abs(x))).re, 0)
    return _half_turns(-order, x, _y(order, abs(x))) + Complex(x.lift(0), jump)


def _continued_k(order: Term, x: Term) -> Complex:
    size = abs(order)
    jump = (x < 0).choose(_i(size, abs(x)) * -math.pi, 0)
    return _half_turns(-size, x, _k(size, abs(x))) + Complex(x.lift(0), jump)


def _hankel(name: str, sign: int) -> FunctionSpec:
    def continued(order: Term, x: Term) -> Complex:
        j, y = _j(order, abs(x)), _y(order, abs(x))
        # On the cut, the first is -exp(-i pi order) times the second at |x|, and their sum is 2J.
        first = -_half_turns(-order, x, j) + _half_turns(-order, x, y).times_i
        second = _half_turns(order, x, 2 * j) - first
        return choose(x < 0, first if sign > 0 else second, Complex(j, y if sign > 0 else -y))

    return FunctionSpec(None, arities=(2,), continued=_with_recurrence(name, continued))


def _spherical_hankel(sign: int) -> FunctionSpec:
    def continued(order: Term, x: Term) -> Complex:
        y = order.apply(Op.SPHERICAL_Y, x)
        return Complex(order.apply(Op.SPHERICAL_J, x), y if sign > 0 else -y)

    return FunctionSpec(None, arities=(2,), continued=continued)


def _real_from_zero(real: _Real, continued: Callable[[Term, Term], Number]) -> FunctionSpec:
    return FunctionSpec(real, real_on=[ANY, NONNEGATIVE], arities=(2,), continued=continued)


SPECS: dict[str, FunctionSpec] = {
    "besselj": _real_from_zero(_j, _continued_first("besselj", _j)),
    "bessely": _real_from_zero(_y, _with_recurrence("bessely", _continued_y)),
    "besseli": _real_from_zero(_i, _continued_first("besseli", _i)),
    "besselk": _real_from_zero(_k, _with_recurrence("besselk", _continued_k)),
    "jn": direct(Op.SPHERICAL_J),
    "yn": direct(Op.SPHERICAL_Y),
    "hankel1": _hankel("hankel1", 1),
    "hankel2": _hankel("hankel2", -1),
    "hn1": _spherical_hankel(1),
    "hn2": _spherical_hankel(-1),
    "airyai": direct(Op.AIRY_AI),
    "airybi": direct(Op.AIRY_BI),
    "airyaiprime": direct(Op.AIRY_AI_PRIME),
    "airybiprime": direct(Op.AIRY_BI_PRIME),
}
