"""The table of elementary functions: how each is lowered to IR, with SymPy's conventions."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import reduce

from alkajit.autodiff.rules.toolkit import is_zero, pi, series
from alkajit.errors import UnsupportedError
from alkajit.ir import Constant, Op, Term
from alkajit.ir.analysis.ranges import ANY, EMPTY, FROM_ONE, NONNEGATIVE, UNIT, Range
from alkajit.special.integers import is_integer
from . import complex_functions as cx
from . import complex_inverses as inverses
from .arithmetic import power, product
from .complex_numbers import Complex, choose
from .custom_derivatives import holomorphic, set_derivative, with_derivative
from .spec import FunctionSpec, direct

_VARIADIC = range(1, sys.maxsize)
_THIRD = Constant.ratio(1, 3)
_TANH_IS_ONE = 20  # from here on, in float64


def _unless_nan(x: Term, value: Term | float) -> Term:
    return x.apply(Op.IS_NUMBER).choose(value, math.nan)


def _log(x: Term, base: Term | None = None) -> Term:
    return x.apply(Op.LOG) if base is None else product([x.apply(Op.LOG), 1 / base.apply(Op.LOG)])


def _complex_log(z: Complex, base: Complex | None = None) -> Complex:
    return cx.log(z) if base is None else cx.log(z) / cx.log(base)


def _log_to(base: int) -> Callable[[Complex], Complex]:
    return lambda z: _complex_log(z, Complex.of(z.re.lift(base)))


@with_derivative(lambda x: -1 / (1 + x * x))
def _acot(x: Term) -> Term:
    return x.equals(0).choose(pi(x) * 0.5, (1 / x).apply(Op.ATAN))


# The next four avoid 1/x, whose rounding would be all that is left of them next to 1.
@with_derivative(lambda x: 1 / _leg(x) / abs(x))
def _asec(x: Term) -> Term:
    return _leg(x).apply(Op.ATAN2, _sign(x))


@with_derivative(lambda x: -1 / _leg(x) / abs(x))
def _acsc(x: Term) -> Term:
    return _sign(x).apply(Op.ATAN2, _leg(x))


@with_derivative(lambda x: -1 / (x * ((1 - x) * (1 + x)).apply(Op.SQRT)))
def _asech(x: Term) -> Term:
    return ((1 - x + ((1 - x) * (1 + x)).apply(Op.SQRT)) / (x + 0)).apply(Op.LOG1P)  # -0.0 + 0 is 0


@with_derivative(lambda x: 1 / (1 - x) / (1 + x))
def _acoth(x: Term) -> Term:
    return (2 / (abs(x) - 1)).apply(Op.LOG1P) * (x < 0).choose(-0.5, 0.5)


@with_derivative(lambda x: -1 / x.apply(Op.HYPOT, 1) / abs(x))
def _acsch(x: Term) -> Term:
    return (1 / x).apply(Op.ASINH)


def _leg(x: Term) -> Term:
    """Compute sqrt(x**2 - 1) without forming the square."""
    return (abs(x) - 1).apply(Op.SQRT) * (abs(x) + 1).apply(Op.SQRT)


def _sinc_derivative(x: Term) -> Term:
    return abs(x).below(1).choose(x * series(x * x, cx.SINC_DERIVATIVE), (x.apply(Op.COS) - _sinc(x)) / x)


@with_derivative(_sinc_derivative)
def _sinc(x: Term) -> Term:
    quotient = abs(x).below(sys.float_info.max).choose(x.apply(Op.SIN), 0) / x  # sin(inf) is NaN
    return x.lift(0).below(abs(x)).choose(quotient, x + 1)


def _sign(x: Term) -> Term:
    return (x > 0).choose(1, (x < 0).choose(-1, _unless_nan(x, 0)))


def _complex_sign(z: Complex) -> Complex:
    on_axis = z.re.equals(0) | z.im.equals(0)
    value = choose(on_axis, Complex(_sign(z.re), _sign(z.im)), cx.direction(z))
    set_derivative(value, [z.re, z.im], _sign_partial)
    return value


def _sign_partial(part: int, parts: Sequence[Term]) -> Complex:
    """Differentiate sign(z) by the real part of z if `part` is 0, and otherwise by the imaginary part."""
    z = Complex(parts[0], parts[1])
    unit = _complex_sign(z)
    return (unit.times_i * (unit.re if part else -unit.im) / abs(z)).patched(is_zero(abs(z)), 0)


def _heaviside(x: Term, at_zero: Term | float = 0.5) -> Term:
    return (x > 0).choose(1, (x < 0).choose(0, _unless_nan(x, at_zero)))


def _kronecker_delta(i: Term, j: Term) -> Term:
    return i.equals(j).choose(1, _unless_nan(i, _unless_nan(j, 0)))


def _complex_kronecker_delta(i: Complex, j: Complex) -> Term:
    return _kronecker_delta(i.re, j.re) * _kronecker_delta(i.im, j.im)


def _levi_civita(*indices: Term) -> Term:
    differences = [later - earlier for earlier, later in itertools.combinations(indices, 2)]
    return product([indices[0].lift(1), *differences]) / math.prod(map(math.factorial, range(len(indices))))


def _singularity(x: Term, start: Term, order: Term) -> Term:
    if order.constant is not None and order.constant.negative:
        raise UnsupportedError(
            "a SingularityFunction of negative order is a DiracDelta, which has no value at its spike",
            "Integrate it first, or replace it by 0 where the spike does not matter.",
        )
    value = (order < 0).choose(math.nan, _unless_nan(x, power(x - start, order)))
    return _unless_nan(order, (x < start).choose(0, value))


def _log_add_exp(exp: Op) -> FunctionSpec:
    def ratio(x: Term, y: Term) -> Term:
        """The lesser exponential over the greater."""
        return (-abs(x - y)).apply(exp)

    def share(x: Term, y: Term, is_lesser: Term) -> Term:
        lesser = x.equals(y).choose(1, ratio(x, y))
        return is_lesser.choose(lesser, 1) / (1 + lesser)

    def curvature(x: Term, y: Term) -> Term:
        return first(x, y) * second(x, y) * (1 if exp is Op.EXP else _log(x.lift(2)))

    first = with_derivative(curvature, lambda x, y: -curvature(x, y))(lambda x, y: share(x, y, x.below(y)))
    second = with_derivative(lambda x, y: -curvature(x, y), curvature)(lambda x, y: share(x, y, y.below(x)))

    @with_derivative(first, second)
    def real(x: Term, y: Term) -> Term:
        unit = 1 if exp is Op.EXP else 1 / _log(x.lift(2))
        excess = ratio(x, y).apply(Op.LOG1P) * unit
        tie = x.lift(2).apply(Op.LOG) * unit  # equal infinities have no difference
        return x.apply(Op.MAX, y) + x.equals(y).choose(tie, excess)

    return FunctionSpec(real, arities=(2,))


def _cosm1(x: Term) -> Term:
    sine = (x * 0.5).apply(Op.SIN)
    return -2 * (sine * sine)


def _complex_cosm1(z: Complex) -> Complex:
    sine = cx.rotated(cx.sinh)(z * 0.5)
    return sine * sine * -2


def _powm1(x: Term, y: Term) -> Term:
    raised, logarithm = x.apply(Op.POW, y), y * abs(x).apply(Op.LOG)
    cancels = abs(logarithm).below(1) & x.lift(0).below(raised)
    return (raised - 1).patched(cancels, logarithm.apply(Op.EXPM1))


@cx.like_power
def _complex_powm1(z: Complex, w: Complex) -> Complex:
    return choose(z.equals_zero, cx.power(z, w) - 1, cx.expm1(w * cx.log(z)))


def _gamma(x: Term) -> Term:
    """Compute gamma, rounded to an integer at small integers, where the math libraries may be inexact."""
    value = x.apply(Op.GAMMA)
    is_factorial = is_integer(x) & value.below(2**22)
    return value.patched(is_factorial, (value + 0.5).apply(Op.FLOOR))


def _one_over(op: Op, complex: Callable[[Complex], Complex]) -> FunctionSpec:
    return FunctionSpec(lambda x: 1 / x.apply(op), complex)


@with_derivative(lambda x: -1 - _cot(x) * _cot(x))
def _cot(x: Term) -> Term:
    return 1 / x.apply(Op.TAN)


def _hyperbolic_quotient(x: Term, above: Op, below: Op) -> Term:
    """tanh or coth, from sinh and cosh, which the optimiser computes with one call."""
    quotient = x.apply(above) / x.apply(below)
    return x.lift(_TANH_IS_ONE).below(abs(x)).choose(x.below(0).choose(-1, 1), quotient)


@with_derivative(lambda x: _sech(x) * _sech(x))
def _sinh_over_cosh(x: Term) -> Term:
    return _hyperbolic_quotient(x, Op.SINH, Op.COSH)


@with_derivative(lambda x: -_csch(x) * _csch(x))
def _cosh_over_sinh(x: Term) -> Term:
    return _hyperbolic_quotient(x, Op.COSH, Op.SINH)


@with_derivative(lambda x: -_sech(x) * _sinh_over_cosh(x))
def _sech(x: Term) -> Term:
    return 1 / x.apply(Op.COSH)


@with_derivative(lambda x: -_csch(x) * _cosh_over_sinh(x))
def _csch(x: Term) -> Term:
    return 1 / x.apply(Op.SINH)


@holomorphic(lambda z: cx.csch(z.over_i) * cx.csch(z.over_i))
def _complex_cot(z: Complex) -> Complex:
    return cx.rotated(cx.tanh)(z).reciprocal


def _componentwise(real: Callable[[Term], Term]) -> FunctionSpec:
    return FunctionSpec(real, lambda z: Complex(real(z.re), real(z.im)), jumps=True)


def _ordered(real: Callable[..., Term], arities: Sequence[int], jumps: bool = True) -> FunctionSpec:
    """Make the spec of a function of reals only, such as Max or Mod. A non-real operand gives NaN."""
    return FunctionSpec(
        real, lambda *values: real(*(value.real_or_nan for value in values)), ANY, arities, jumps
    )


def _extreme(op: Op) -> FunctionSpec:
    return _ordered(lambda *values: reduce(lambda a, b: a.apply(op, b), values), _VARIADIC, jumps=False)


_CBRT = FunctionSpec(
    lambda x: power(x, x.lift(_THIRD)), lambda z: cx.power(z, Complex.of(z.re.lift(_THIRD))), NONNEGATIVE
)

# By SymPy's names.
ELEMENTARY: dict[str, FunctionSpec] = {
    "pow": FunctionSpec(power, cx.power, NONNEGATIVE, (2,)),
    **dict.fromkeys(["sqrt", "Sqrt"], direct(Op.SQRT, cx.sqrt, NONNEGATIVE)),
    **dict.fromkeys(["cbrt", "Cbrt"], _CBRT),
    "hypot": direct(Op.HYPOT, cx.hypot),
    "fma": direct(Op.FMA, lambda a, b, c: a * b + c),
    "exp": direct(Op.EXP, cx.exp),
    "exp2": direct(Op.EXP2, cx.exp2),
    "expm1": direct(Op.EXPM1, cx.expm1),
    "powm1": FunctionSpec(_powm1, _complex_powm1, NONNEGATIVE, (2,)),
    "log": FunctionSpec(_log, _complex_log, NONNEGATIVE, (1, 2)),
    "log2": direct(Op.LOG2, _log_to(2), NONNEGATIVE),
    "log10": direct(Op.LOG10, _log_to(10), NONNEGATIVE),
    "log1p": direct(Op.LOG1P, cx.log1p, Range(-1)),
    "logaddexp": _log_add_exp(Op.EXP),
    "logaddexp2": _log_add_exp(Op.EXP2),
    "sin": direct(Op.SIN, cx.rotated(cx.sinh)),
    "cos": direct(Op.COS, lambda z: cx.cosh(z.over_i)),
    "tan": direct(Op.TAN, cx.rotated(cx.tanh)),
    "sec": _one_over(Op.COS, lambda z: cx.sech(z.over_i)),
    "csc": _one_over(Op.SIN, lambda z: cx.csch(z.over_i).over_i),
    "cot": FunctionSpec(_cot, _complex_cot),
    "sinc": FunctionSpec(_sinc, cx.sinc),
    "cosm1": FunctionSpec(_cosm1, _complex_cosm1),
    "asin": direct(Op.ASIN, inverses.asin, UNIT),
    "acos": direct(Op.ACOS, inverses.acos, UNIT),
    "atan": direct(Op.ATAN, cx.rotated(inverses.atanh)),
    "atan2": direct(Op.ATAN2, inverses.atan2, EMPTY),  # the complex form ignores the signs of zeros
    "asec": FunctionSpec(_asec, inverses.asec, FROM_ONE),
    "acsc": FunctionSpec(_acsc, inverses.acsc, FROM_ONE),
    "acot": FunctionSpec(_acot, lambda z: inverses.acoth(z.over_i).over_i),
    "sinh": direct(Op.SINH, cx.sinh),
    "cosh": direct(Op.COSH, cx.cosh),
    "tanh": direct(Op.TANH, cx.tanh),
    "sech": FunctionSpec(_sech, cx.sech),
    "csch": FunctionSpec(_csch, cx.csch),
    "coth": _one_over(Op.TANH, cx.coth),
    "asinh": direct(Op.ASINH, cx.rotated(inverses.asin)),
    "acosh": direct(Op.ACOSH, inverses.acosh, FROM_ONE),
    "atanh": direct(Op.ATANH, inverses.atanh, UNIT),
    "asech": FunctionSpec(_asech, inverses.asech, Range(0, 1)),
    "acsch": FunctionSpec(_acsch, lambda z: inverses.acsc(z.times_i).times_i),
    "acoth": FunctionSpec(_acoth, inverses.acoth, FROM_ONE),
    "erf": direct(Op.ERF),
    "erfc": direct(Op.ERFC),
    "gamma": FunctionSpec(_gamma),
    "factorial": FunctionSpec(lambda x: _gamma(x + 1)),
    "Abs": direct(Op.ABS, abs),
    "sign": FunctionSpec(_sign, _complex_sign, jumps=True),
    "arg": FunctionSpec(lambda x: cx.argument(Complex.of(x)), cx.argument),
    "re": FunctionSpec(lambda x: x, lambda z: z.re),
    "im": FunctionSpec(lambda x: _unless_nan(x, 0), lambda z: z.im),  # NaN may stand for a non-real value
    "conjugate": FunctionSpec(lambda x: x, lambda z: z.conjugate),
    "floor": _componentwise(lambda x: x.apply(Op.FLOOR)),
    "ceiling": _componentwise(lambda x: x.apply(Op.CEIL)),
    "frac": _componentwise(lambda x: x - x.apply(Op.FLOOR)),
    "Mod": _ordered(lambda x, y: x.apply(Op.MOD, y), (2,)),
    "Rem": _ordered(lambda x, y: x.apply(Op.FMOD, y), (2,)),
    **dict.fromkeys(["Min", "minimum"], _extreme(Op.MIN)),
    **dict.fromkeys(["Max", "maximum"], _extreme(Op.MAX)),
    "Heaviside": _ordered(_heaviside, (1, 2)),
    "SingularityFunction": _ordered(_singularity, (3,)),
    "KroneckerDelta": FunctionSpec(_kronecker_delta, _complex_kronecker_delta, ANY, (2,), jumps=True),
    "LeviCivita": _ordered(_levi_civita, _VARIADIC),
}
