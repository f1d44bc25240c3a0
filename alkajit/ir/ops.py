"""The table of operations. Each entry drives type checks, constant folding, costs and both targets."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from .constants import add, equal, erfc, gamma, less, modulo, mp, remainder


class Kind(Enum):
    """The type of a node's value. REAL has the precision that code generation picks."""

    REAL = "real"
    DOUBLE = "double"  # a float64 in a float32 program. Only the mixed-precision pass makes them.
    BOOL = "bool"
    INT = "int"  # 64 bits, for counters and indices alone
    INDEX = "index"  # an integer or invalid, for look-ups
    TABLE = "table"
    LOOP = "loop"

    __hash__ = object.__hash__  # as for `Op`


class Singularity(Enum):
    """Where an operation has a domain boundary, pole or jump in an operand, so that rounding matters."""

    ZERO = "at zero"
    POLE = "at zero, where the result is infinite"
    OTHER = "somewhere else"


@dataclass(frozen=True, eq=False)
class Spec:
    """An operation's types and properties, and how it is lowered.

    It lowers to an LLVM `instruction` or `intrinsic`, a call of `libm_name`, or a call of its `expansion` in
    IR. Given both calls, a GPU takes libdevice's. With none, it is structural, inlined by `special`,
    or `is_lowered_by_target`.
    """

    operands: tuple[Kind, ...] = ()
    exact: Callable[..., Any] | None = None  # on mpmath numbers
    instruction: str = ""  # {0} is the first operand with its type, {b} the last without; {type} the result's
    intrinsic: str = ""
    libm_name: str = ""  # the C name, from which libdevice's and libmvec's follow
    expansion: str = ""  # a function of `special`, as in "elliptic.complete_first"
    is_lowered_by_target: bool = False  # whether it has only the inline lowering that each target gives it
    result: Kind = Kind.REAL
    cost: int = 1  # roughly, in additions
    commutative: bool = False
    singularities: tuple[Singularity | None, ...] = ()  # by operand
    finite_at_infinity: bool = False  # an infinite operand can give a finite result
    # `exact` takes time in proportion to its last operand's exponent, or worse.
    slow_when_huge: bool = False

    @functools.cached_property
    def is_function(self) -> bool:
        """Whether it is a pure function of its operands, as opposed to a leaf, a loop part or a look-up."""
        return bool(self.exact or self.expansion)

    @functools.cached_property
    def is_call(self) -> bool:
        """Whether it calls code whose last bits may differ between the targets."""
        return bool(self.libm_name or self.expansion)


_ONE, _TWO, _THREE = ((Kind.REAL,) * count for count in (1, 2, 3))
_AT_ZERO, _POLE, _ELSEWHERE = (Singularity.ZERO,), (Singularity.POLE,), (Singularity.OTHER,)
_BOOLS, _INTS = (Kind.BOOL,) * 2, (Kind.INT,) * 2


def _comparison(name: str, exact: Callable[..., Any], **traits: Any) -> Spec:
    return Spec(_TWO, exact, f"fcmp {name} {{0}}, {{b}}", result=Kind.BOOL, **traits)


def _logic(name: str, exact: Callable[[bool, bool], bool]) -> Spec:
    instruction = f"{name} {{0}}, {{b}}"
    return Spec(_BOOLS, lambda a, b: exact(bool(a), bool(b)), instruction, result=Kind.BOOL, commutative=True)


def _unit_scale(a: Any, b: Any) -> Any:
    return mp.ldexp(1, -1 - mp.frexp(max(abs(a), abs(b)))[1])


def _on_indices(arity: int = 2, cost: int = 1) -> Spec:
    return Spec((Kind.INDEX,) * arity, result=Kind.INDEX, cost=cost)


def _library(name: str, exact: Callable[..., Any], arity: int = 1, cost: int = 30, **traits: Any) -> Spec:
    return Spec((Kind.REAL,) * arity, exact, libm_name=name, cost=cost, finite_at_infinity=True, **traits)


def _special(expansion: str, cost: int, arity: int = 1, **traits: Any) -> Spec:
    """The spec of a special function. It is never constant-folded, as mpmath may take unbounded time."""
    return Spec((Kind.REAL,) * arity, expansion=expansion, cost=cost, finite_at_infinity=True, **traits)


class Op(Enum):
    """The IR's operations."""

    INPUT = Spec(cost=0)
    CONST = Spec(cost=0)
    COUNTING_LIMIT = Spec(cost=0)  # below it, its own precision holds every integer
    CONSTANTS = Spec(result=Kind.TABLE, cost=15)  # the cost is per entry, as a loop reads them all
    # A table of scalar inputs, given by their places in the argument buffer. Only compiled kernels have one.
    SCALARS = Spec(result=Kind.TABLE, cost=0)

    # `loops.py` describes these four.
    COUNTER = Spec(result=Kind.INT, cost=0)
    CARRIED = Spec(cost=0)
    LOOP = Spec(result=Kind.LOOP, cost=1000)
    RESULT = Spec(cost=0)
    LOOKUP = Spec(cost=8)  # (table, *indices). NaN outside the table.
    # (value, *operands) equals the value. Its `DerivativeRule` gives its derivatives by the operands.
    CUSTOM_DERIVATIVE = Spec(cost=0)
    # It has no value. Custom derivatives pass through it, or find their operands in it.
    PLACEHOLDER = Spec(cost=0)

    CONVERT = Spec(_ONE, operator.pos, cost=2)  # between REAL and DOUBLE
    NEG = Spec(_ONE, operator.neg, "fneg {0}", cost=0)
    ADD = Spec(_TWO, add, "fadd {0}, {b}", commutative=True)
    MUL = Spec(_TWO, operator.mul, "fmul {0}, {b}", commutative=True)
    DIV = Spec(_TWO, operator.truediv, "fdiv {0}, {b}", cost=10, singularities=(None, Singularity.POLE))
    # DIV by a divisor near 1, which needs no care for the range. A GPU may be 1.5 ulp off.
    NORMAL_DIV = Spec(_TWO, operator.truediv, "fdiv {0}, {b}", cost=6)
    # A power of two that takes the larger operand's magnitude near 1. It is normal, whatever they are.
    UNIT_SCALE = Spec(_TWO, _unit_scale, is_lowered_by_target=True, cost=2, commutative=True)
    # FMA always rounds once. MULADD rounds twice where the processor cannot fuse.
    FMA = Spec(_THREE, lambda a, b, c: a * b + c, intrinsic="fma")
    MULADD = Spec(_THREE, lambda a, b, c: a * b + c, intrinsic="fmuladd")
    # No rewrite regroups or fuses across a FENCE. SUM_ERROR is the rounding error of an ADD.
    FENCE = Spec(_ONE, operator.pos, "bitcast {0} to {type}", cost=0)
    SUM_ERROR = Spec(_TWO, lambda a, b: mp.zero, cost=5)
    # Its operand, at a place where float32 suffices: the mixed-precision pass spreads float64 no further.
    NARROW = Spec(_ONE, operator.pos, cost=0)
    # (constant, tag) equals the constant, but a GPU's compilers do not know it. Only recomputing makes them.
    OPAQUE = Spec(_TWO, cost=0)
    ABS = Spec(_ONE, abs, intrinsic="fabs")
    # Not from the library: libdevice's sqrtf depends on a compiler option to be exact.
    SQRT = Spec(_ONE, mp.sqrt, intrinsic="sqrt", cost=15, singularities=_AT_ZERO)
    RSQRT = _library("rsqrt", lambda x: 1 / mp.sqrt(x), cost=15, singularities=_POLE)

    MIN = Spec(_TWO, min, intrinsic="minimum", commutative=True, finite_at_infinity=True)  # NaN if either is
    MAX = Spec(_TWO, max, intrinsic="maximum", commutative=True, finite_at_infinity=True)
    FLOOR = Spec(_ONE, mp.floor, intrinsic="floor", singularities=_ELSEWHERE)
    CEIL = Spec(_ONE, mp.ceil, intrinsic="ceil", singularities=_ELSEWHERE)
    MOD = Spec(_TWO, modulo, cost=20, singularities=_ELSEWHERE * 2)  # with the divisor's sign

    EQ = _comparison("oeq", equal, commutative=True, singularities=_ELSEWHERE * 2)
    LT = _comparison("olt", less, singularities=_ELSEWHERE * 2)
    LE = _comparison("ole", lambda a, b: not less(b, a), singularities=_ELSEWHERE * 2)
    # LT between two formulas that both serve at the boundary, so that its operands may be rewritten.
    BELOW = _comparison("olt", less)
    NOT = Spec((Kind.BOOL,), operator.not_, "icmp eq {0}, zeroinitializer", result=Kind.BOOL, cost=0)
    AND = _logic("and", operator.and_)
    OR = _logic("or", operator.or_)
    XOR = _logic("xor", operator.xor)
    IS_NUMBER = Spec(_ONE, lambda x: not mp.isnan(x), "fcmp ord {0}, {b}", result=Kind.BOOL)
    SELECT = Spec((Kind.BOOL, *_TWO), lambda c, a, b: a if c else b, "select {0}, {1}, {2}")

    # Undefined unless its operand is an integer that INT holds.
    TO_INT = Spec(
        _ONE, operator.pos, "fptosi {0} to {type}", result=Kind.INT, cost=4, singularities=_ELSEWHERE
    )
    TO_REAL = Spec((Kind.INT,), operator.pos, "sitofp {0} to {type}", cost=4)
    INT_ADD = Spec(_INTS, operator.add, "add {0}, {b}", result=Kind.INT, commutative=True)
    INT_MUL = Spec(_INTS, operator.mul, "mul {0}, {b}", result=Kind.INT, commutative=True)
    INT_MAX = Spec(_INTS, max, intrinsic="smax", result=Kind.INT, commutative=True)
    INT_MIN = Spec(_INTS, min, intrinsic="smin", result=Kind.INT, commutative=True)
    # Neither operand is negative.
    INT_DIV = Spec(_INTS, lambda a, b: mp.floor(a / b), "udiv {0}, {b}", result=Kind.INT, cost=20)
    INT_REM = Spec(_INTS, remainder, "srem {0}, {b}", result=Kind.INT, cost=20)  # the divisor is positive

    # `indices.py` describes these.
    TO_INDEX = Spec(_ONE, result=Kind.INDEX, cost=2, singularities=_ELSEWHERE)
    FROM_INDEX = Spec((Kind.INDEX,), cost=4)  # NaN if it is invalid
    INDEX_NEG = _on_indices(arity=1)
    INDEX_ADD = _on_indices()
    INDEX_MUL = _on_indices()
    INDEX_MIN = _on_indices()
    INDEX_MAX = _on_indices()
    INDEX_MOD = _on_indices(cost=4)  # with the divisor's sign

    FMOD = _library("fmod", remainder, arity=2, cost=90, singularities=_ELSEWHERE * 2)  # the dividend's sign
    POW = _library("pow", mp.power, arity=2, cost=90, slow_when_huge=True, singularities=_AT_ZERO)
    EXP = _library("exp", mp.exp, slow_when_huge=True)
    EXP2 = _library("exp2", lambda x: mp.power(2, x), slow_when_huge=True)
    EXPM1 = _library("expm1", mp.expm1, slow_when_huge=True)
    LOG = _library("log", mp.ln, singularities=_POLE)
    LOG2 = _library("log2", lambda x: mp.ln(x) / mp.ln2, singularities=_POLE)
    LOG10 = _library("log10", lambda x: mp.ln(x) / mp.ln10, singularities=_POLE)
    LOG1P = _library("log1p", mp.log1p, singularities=_ELSEWHERE)
    SIN = _library("sin", mp.sin, slow_when_huge=True)
    COS = _library("cos", mp.cos, slow_when_huge=True)
    TAN = _library("tan", mp.tan, cost=50, slow_when_huge=True)
    ASIN = _library("asin", mp.asin, cost=50, singularities=_ELSEWHERE)
    ACOS = _library("acos", mp.acos, cost=50, singularities=_ELSEWHERE)
    ATAN = _library("atan", mp.atan, cost=50)
    ATAN2 = _library("atan2", mp.atan2, arity=2, cost=60, singularities=_AT_ZERO * 2)
    HYPOT = _library("hypot", mp.hypot, arity=2)  # the libraries' last bit depends on the order
    SINH = _library("sinh", mp.sinh, cost=50, slow_when_huge=True)
    COSH = _library("cosh", mp.cosh, cost=50, slow_when_huge=True)
    TANH = _library("tanh", mp.tanh, cost=50, slow_when_huge=True)
    ASINH = _library("asinh", mp.asinh, cost=70)
    ACOSH = _library("acosh", mp.acosh, cost=70, singularities=_ELSEWHERE)
    ATANH = _library("atanh", mp.atanh, cost=70, singularities=_ELSEWHERE)
    ERF = _library("erf", mp.erf, cost=50, slow_when_huge=True)
    ERFC = _library("erfc", erfc, cost=70, slow_when_huge=True)
    GAMMA = _library(
        "tgamma", gamma, cost=150, slow_when_huge=True, singularities=_ELSEWHERE, expansion="gamma.gamma"
    )

    # Bessel and Airy functions
    BESSEL_J0 = _special("bessel_low.j0", 80)
    BESSEL_J1 = _special("bessel_low.j1", 80)
    BESSEL_Y0 = _special("bessel_low.y0", 120, singularities=_POLE)
    BESSEL_Y1 = _special("bessel_low.y1", 120, singularities=_POLE)
    BESSEL_I0 = _special("bessel_low.i0", 70)
    BESSEL_I1 = _special("bessel_low.i1", 70)
    BESSEL_K0 = _special("bessel_low.k0", 100, singularities=_POLE)
    BESSEL_K1 = _special("bessel_low.k1", 100, singularities=_POLE)
    BESSEL_J = _special("bessel.j", 400, 2, singularities=_ELSEWHERE + _AT_ZERO)
    BESSEL_Y = _special("bessel.y", 400, 2, singularities=_ELSEWHERE + _POLE)
    BESSEL_I = _special("bessel.i", 400, 2, singularities=_ELSEWHERE + _AT_ZERO)
    BESSEL_K = _special("bessel.k", 400, 2, singularities=_ELSEWHERE + _POLE)
    SPHERICAL_J = _special("bessel.spherical_j", 400, 2, singularities=_ELSEWHERE + _AT_ZERO)
    SPHERICAL_Y = _special("bessel.spherical_y", 400, 2, singularities=_ELSEWHERE + _POLE)
    CYLINDER = _special("bessel.cylinder", 800, 4)
    MODIFIED_CYLINDER = _special("bessel.modified_cylinder", 500, 4)
    AIRY_AI = _special("airy.ai", 200)
    AIRY_AI_PRIME = _special("airy.ai_prime", 200)
    AIRY_BI = _special("airy.bi", 200)
    AIRY_BI_PRIME = _special("airy.bi_prime", 200)

    # Functions related to gamma, and zeta functions
    SINPI = _special("half_turns.sinpi", 25, libm_name="sinpi")
    COSPI = _special("half_turns.cospi", 25, libm_name="cospi")
    LOG_ABS_GAMMA = _special("gamma.log_size", 100, libm_name="lgamma", singularities=_ELSEWHERE)
    RECIPROCAL_GAMMA = _special("gamma.reciprocal", 100)
    MULTIGAMMA = _special("gamma.multigamma", 700, 2, singularities=_ELSEWHERE * 2)
    BETA = _special("gamma_ratios.beta", 200, 2, singularities=_ELSEWHERE * 2)
    BINOMIAL = _special("gamma_ratios.binomial", 200, 2, singularities=_ELSEWHERE * 2)
    RISING = _special("gamma_ratios.rising", 150, 2, singularities=_ELSEWHERE * 2)
    FALLING = _special("gamma_ratios.falling", 150, 2, singularities=_ELSEWHERE * 2)
    CATALAN = _special("gamma_ratios.catalan", 200, singularities=_ELSEWHERE)
    DOUBLE_FACTORIAL = _special("gamma_ratios.double_factorial", 50, singularities=_ELSEWHERE)
    ROOT_OF_RATIO = _special("factorial_roots.ratio", 400, 2)
    ROOT_OF_BINOMIAL = _special("factorial_roots.binomial", 500, 2)
    DIGAMMA = _special("digamma.digamma", 80, singularities=_ELSEWHERE)
    HARMONIC = _special("digamma.harmonic", 90, singularities=_ELSEWHERE)
    ZETA = _special("zeta.zeta", 60, singularities=_ELSEWHERE)
    ETA = _special("zeta.eta", 100)
    SCALED_ZETA = _special("euler_maclaurin.scaled_sum", 400, 2)
    ZETA_DIFFERENCE = _special("euler_maclaurin.difference", 1000, 4)
    POWER_SUM = _special("hurwitz.power_sum", 5000, 3)
    HURWITZ_RIGHT = _special("hurwitz.zeta_right", 500, 2)
    HURWITZ = _special("hurwitz.zeta", 500, 2, singularities=_ELSEWHERE * 2)
    POLYGAMMA = _special("hurwitz.polygamma", 500, 2, singularities=_ELSEWHERE * 2)
    ETA_RIGHT = _special("hurwitz.eta_right", 1000, 2)
    HURWITZ_ETA = _special("hurwitz.eta", 1000, 2, singularities=_ELSEWHERE * 2)
    HARMONIC_OF_ORDER = _special("hurwitz.harmonic", 1000, 2, singularities=_ELSEWHERE * 2)
    POLYLOG = _special("polylog.polylog", 500, 2, singularities=_ELSEWHERE * 2)

    # Incomplete functions, and integrals
    E1 = _special("exponential_integrals.e1", 90, singularities=_POLE)
    EI = _special("exponential_integrals.ei", 100, singularities=_POLE)
    LI = _special("exponential_integrals.li", 110, singularities=_ELSEWHERE)
    OFFSET_LI = _special("exponential_integrals.offset_li", 120, singularities=_ELSEWHERE)
    SHI = _special("exponential_integrals.shi", 60)
    CHI = _special("exponential_integrals.chi", 80, singularities=_POLE)
    SI = _special("oscillating_integrals.si", 90)
    CI = _special("oscillating_integrals.ci", 110, singularities=_POLE)
    FRESNEL_S = _special("oscillating_integrals.fresnel_s", 120)
    FRESNEL_C = _special("oscillating_integrals.fresnel_c", 120)
    ERFI = _special("error_functions.erfi", 70)
    ERF_DIFFERENCE = _special("error_functions.difference", 200, 2)
    ERFINV = _special("error_functions.inverse", 60, libm_name="erfinv", singularities=_ELSEWHERE)
    ERFCINV = _special(
        "error_functions.complement_inverse", 60, libm_name="erfcinv", singularities=_ELSEWHERE
    )
    ERF_DIFFERENCE_INVERSE = _special(
        "error_functions.difference_inverse", 200, 2, singularities=_ELSEWHERE * 2
    )
    LOWER_GAMMA = _special("incomplete_gamma.lower", 500, 2, singularities=_ELSEWHERE + _AT_ZERO)
    UPPER_GAMMA = _special("incomplete_gamma.upper", 800, 2, singularities=_ELSEWHERE + _AT_ZERO)
    GAMMA_TAIL = _special("moments.gamma_tail", 10000, 4, singularities=(None, None, *_ELSEWHERE, *_AT_ZERO))
    GROWING_GAMMA = _special("incomplete_gamma.growing", 600, 2, singularities=_ELSEWHERE + _AT_ZERO)
    EXPINT = _special("incomplete_gamma.exponential_integral", 600, 2, singularities=_ELSEWHERE + _POLE)
    INCOMPLETE_BETA = _special("incomplete_beta.plain", 900, 4, singularities=_ELSEWHERE * 4)
    REGULARIZED_BETA = _special("incomplete_beta.regularized", 900, 4, singularities=_ELSEWHERE * 4)
    BETA_WEIGHT = _special("prefactors.beta_weight", 300, 6)
    BETA_BY_QUADRATURE = _special("beta_quadrature.between", 20000, 5)
    BETA_SEGMENT = _special("beta_quadrature.segment", 20000, 8)
    BETA_DESCENT = _special("beta_quadrature.descent", 10000, 5)

    # Polynomials. The degree comes first.
    LEGENDRE = _special("legendre.legendre", 200, 2, singularities=_ELSEWHERE)
    ASSOCIATED_LEGENDRE = _special("legendre.associated", 400, 3, singularities=_ELSEWHERE * 3)
    HARMONIC_AMPLITUDE = _special("legendre.harmonic_amplitude", 400, 3, singularities=_ELSEWHERE * 2)
    CHEBYSHEV_T = _special("legendre.chebyshev_first", 100, 2, singularities=_ELSEWHERE)
    CHEBYSHEV_U = _special("legendre.chebyshev_second", 100, 2, singularities=_ELSEWHERE)
    HERMITE = _special("polynomials.hermite", 200, 2, singularities=_ELSEWHERE)
    HERMITE_PROBABILISTS = _special("polynomials.hermite_probabilists", 200, 2, singularities=_ELSEWHERE)
    LAGUERRE = _special("polynomials.laguerre", 400, 3, singularities=_ELSEWHERE * 2)
    GEGENBAUER = _special("polynomials.gegenbauer", 400, 3, singularities=_ELSEWHERE * 2)
    JACOBI = _special("polynomials.jacobi", 500, 4, singularities=_ELSEWHERE * 3)

    # Elliptic integrals, and Lambert's W
    ELLIPTIC_K = _special("elliptic.complete_first", 70, singularities=_ELSEWHERE)
    ELLIPTIC_E = _special("elliptic.complete_second", 70, singularities=_ELSEWHERE)
    ELLIPTIC_PI = _special("elliptic.complete_third", 250, 2, singularities=_ELSEWHERE * 2)
    INCOMPLETE_F = _special("elliptic.first", 300, 2, singularities=_ELSEWHERE * 2)
    INCOMPLETE_E = _special("elliptic.second", 400, 2, singularities=_ELSEWHERE * 2)
    INCOMPLETE_PI = _special("elliptic.third", 900, 3, singularities=_ELSEWHERE * 3)
    COMPLETE_MOMENT = _special("moments.complete_elliptic", 8000, 5, singularities=_ELSEWHERE * 5)
    ELLIPTIC_MOMENT = _special("moments.elliptic", 8000, 6, singularities=_ELSEWHERE * 6)
    CARLSON_RC = _special("carlson.degenerate", 80)  # with 1 as its first argument
    LAMBERT_W = _special("lambert.principal", 130, singularities=_ELSEWHERE)
    LAMBERT_W_LOWER = _special("lambert.lower", 130, singularities=_ELSEWHERE)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    __hash__ = object.__hash__  # Enum's own is Python code, and every new node is hashed
