"""The gamma function's kin, and zeta functions."""

import math

from ...errors import UnsupportedError
from ...ir import Op, Term
from ...ir.ranges import ANY, NONNEGATIVE, Range
from ..complex_numbers import Complex
from ..rows import Function, direct


def _is_cut(x: Term) -> Term:
    return (x < 0) & ~(x.apply(Op.FLOOR).equals(x) & (x > -math.inf))


def _loggamma(x: Term) -> Term:
    return _is_cut(x).choose(math.nan, x.apply(Op.LOG_ABS_GAMMA))


def _continued_loggamma(x: Term) -> Complex:
    return Complex(x.apply(Op.LOG_ABS_GAMMA), _is_cut(x).choose(x.apply(Op.FLOOR) * math.pi, 0))


def _polygamma(n: Term, x: Term) -> Term:
    if n.constant is not None and not (n.constant.is_whole and float(n.constant) >= -1):
        raise UnsupportedError(
            f"polygamma of order {float(n.constant):g} is not supported", "Use a whole order from -1 up."
        )
    return x.apply(Op.DIGAMMA) if n.is_constant(0) else n.apply(Op.POLYGAMMA, x)


def _one_or_two(one: Op, two: Op, real_on: list[Range]) -> Function:
    return Function(lambda x, *more: x.apply(two if more else one, *more), None, real_on, (1, 2))


ROWS: dict[str, Function] = {
    "loggamma": Function(_loggamma, real_on=NONNEGATIVE, continued=_continued_loggamma),
    "digamma": direct(Op.DIGAMMA),
    "trigamma": Function(lambda x: _polygamma(x.lift(1), x)),
    "polygamma": Function(_polygamma, arities=(2,)),
    "multigamma": direct(Op.MULTIGAMMA),
    "beta": direct(Op.BETA),
    "binomial": direct(Op.BINOMIAL),
    "RisingFactorial": direct(Op.RISING),
    "FallingFactorial": direct(Op.FALLING),
    "catalan": direct(Op.CATALAN),
    "factorial2": direct(Op.DOUBLE_FACTORIAL, jumps=True),
    "harmonic": _one_or_two(Op.HARMONIC, Op.HARMONIC_OF_ORDER, [ANY, ANY]),
    "zeta": _one_or_two(Op.ZETA, Op.HURWITZ, [ANY, NONNEGATIVE]),
    "dirichlet_eta": _one_or_two(Op.ETA, Op.HURWITZ_ETA, [ANY, NONNEGATIVE]),
    "polylog": direct(Op.POLYLOG, real_on=[ANY, Range(high=1)]),
}
