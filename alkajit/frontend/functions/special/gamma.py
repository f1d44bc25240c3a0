"""Functions related to gamma, and zeta functions."""

import math
from itertools import accumulate

from alkajit.errors import UnsupportedError
from alkajit.frontend.functions import complex_functions as cx
from alkajit.frontend.functions.complex_numbers import Complex
from alkajit.frontend.functions.spec import FunctionSpec, direct
from alkajit.ir import Op, Term
from alkajit.ir.analysis.ranges import ANY, NONNEGATIVE, Range
from alkajit.special.integers import is_integer

_MAX_CONTINUED_ORDER = 100  # the formula grows with the order


def _is_cut(x: Term) -> Term:
    return (x < 0) & ~(is_integer(x) & (x > -math.inf))


def _loggamma(x: Term) -> Term:
    return _is_cut(x).choose(math.nan, x.apply(Op.LOG_ABS_GAMMA))


def _continued_loggamma(x: Term) -> Complex:
    return Complex(x.apply(Op.LOG_ABS_GAMMA), _is_cut(x).choose(x.apply(Op.FLOOR) * math.pi, 0))


def _polygamma(n: Term, x: Term) -> Term:
    if n.constant is not None and not (n.constant.is_integer and float(n.constant) >= -1):
        raise UnsupportedError(
            f"polygamma of order {float(n.constant):g} is not supported", "Use an integer order from -1 up."
        )
    return x.apply(Op.DIGAMMA) if n.is_constant(0) else n.apply(Op.POLYGAMMA, x)


def _integer_order(name: str, order: Term) -> int:
    if (
        order.constant is None
        or not order.constant.is_integer
        or abs(float(order.constant)) > _MAX_CONTINUED_ORDER
    ):
        raise UnsupportedError(
            f"{name} may not be real at these arguments, and its complex values are not supported",
            "Give it a constant integer order, or hold its argument in its real domain by Min or Max.",
        )
    return int(order.constant)


def _continued_polylog(order: Term, z: Term) -> Complex:
    """Continue polylog onto its cut, from below, by the inversion formula."""
    n = _integer_order("polylog", order)
    if n < 2:
        return -cx.log(Complex.of(1 - z)) if n == 1 else Complex.of(order.apply(Op.POLYLOG, z))
    inside, logarithm = order.apply(Op.POLYLOG, (z > 1).choose(1 / z, z)), z.apply(Op.LOG)
    terms = list(accumulate(range(1, n + 1), lambda term, k: term * logarithm / k, initial=z.lift(1)))
    first = inside if n % 2 else -inside
    real = sum((terms[k] * z.lift(n - k).apply(Op.ZETA) * 2 for k in range(n, -1, -2)), first)
    return Complex((z > 1).choose(real, inside), (z > 1).choose(terms[n - 1] * -math.pi, 0))


def _one_or_two(name: str, unary: Op, binary: Op, real_on: list[Range], order_at: int) -> FunctionSpec:
    """Make the spec of a function with a unary and a binary form, such as Riemann's and Hurwitz's zeta."""

    def continued(*operands: Term) -> Term:
        _integer_order(name, operands[order_at])  # an integer order keeps it real outside `real_on`
        return operands[0].apply(binary, operands[1])

    def real(x: Term, *more: Term) -> Term:
        return x.apply(binary if more else unary, *more)

    return FunctionSpec(real, None, {1: [ANY], 2: real_on}, (1, 2), continued=continued)


SPECS: dict[str, FunctionSpec] = {
    "loggamma": FunctionSpec(_loggamma, real_on=NONNEGATIVE, continued=_continued_loggamma),
    "digamma": direct(Op.DIGAMMA),
    "trigamma": FunctionSpec(lambda x: _polygamma(x.lift(1), x)),
    "polygamma": FunctionSpec(_polygamma, arities=(2,)),
    "multigamma": direct(Op.MULTIGAMMA),
    "beta": direct(Op.BETA),
    "binomial": direct(Op.BINOMIAL),
    "RisingFactorial": direct(Op.RISING),
    "FallingFactorial": direct(Op.FALLING),
    "catalan": direct(Op.CATALAN),
    "factorial2": direct(Op.DOUBLE_FACTORIAL, jumps=True),
    "harmonic": _one_or_two("harmonic", Op.HARMONIC, Op.HARMONIC_OF_ORDER, [Range(-1), ANY], 1),
    "zeta": _one_or_two("zeta", Op.ZETA, Op.HURWITZ, [ANY, NONNEGATIVE], 0),
    "dirichlet_eta": _one_or_two("dirichlet_eta", Op.ETA, Op.HURWITZ_ETA, [ANY, NONNEGATIVE], 0),
    "polylog": direct(Op.POLYLOG, real_on=[ANY, Range(high=1)], continued=_continued_polylog),
}
