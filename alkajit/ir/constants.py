"""Constants, kept far more precisely than any kernel needs so that each is rounded only once."""

import functools
import math
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mpmath
import numpy as np
from mpmath import libmp

# The largest float64 is 2^2098 times the smallest, so terms in range may cancel down to any result.
PRECISION = 2400
# The rest are rounding noise, which must not decide a sign or a domain: sqrt(1 - 0.6**2 - 0.8**2) is 0.
_TRUSTED_BITS = 2300
_SHORT_BITS = 2200  # a value that rounds to so few is taken to be exactly that
_GAMMA_BITS = 300
FLOAT32_BITS, FLOAT64_BITS = 24, 53  # of the significand
MAX_DEGREE = 64  # of a power that is multiplied out. Above it, pow is no slower.
MAX_INTEGER = 2**64  # a larger constant stands for a float, such as a mass in kilograms

_FLOAT64 = np.dtype(np.float64)
_MAX_NORMAL_MAGNITUDE = 1021  # within it, a float64 is neither subnormal nor infinite
_REMEMBERED = 1024  # numbers, and results of folding
# The commonest functions, on the raw form. They need neither a context nor its lock.
_RAW: dict[object, Callable[..., Any]] = {operator.neg: libmp.mpf_neg, operator.mul: libmp.mpf_mul}

# A context of our own leaves the user's `mpmath.mp` alone. Its functions change its precision
# while they run, hence the lock.
mp = mpmath.MPContext()
mp.prec = PRECISION
_mp_lock = threading.Lock()


def _reset_after_fork() -> None:
    global _mp_lock
    _mp_lock, mp.prec = threading.Lock(), PRECISION


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


class Constant(NamedTuple):
    """A number in mpmath's raw form, ±mantissa * 2**exponent. The mantissa is odd, so the form is unique."""

    negative: int
    mantissa: int
    exponent: int
    bits: int

    @staticmethod
    @functools.lru_cache(_REMEMBERED, typed=True)
    def of(value: float) -> "Constant":
        return Constant(*(libmp.from_int(value) if isinstance(value, int) else libmp.from_float(value)))

    @classmethod
    def of_fields(cls, fields: Sequence[int]) -> "Constant":
        negative, mantissa, exponent, bits = fields
        return cls(negative, libmp.MPZ(mantissa), exponent, bits)

    @staticmethod
    @functools.lru_cache(_REMEMBERED)
    def ratio(numerator: int, denominator: int) -> "Constant":
        return Constant(*libmp.from_rational(numerator, denominator, PRECISION, libmp.round_nearest))

    @property
    def magnitude(self) -> int:
        """The least m with abs(value) < 2**m, for a finite value other than zero."""
        return self.exponent + self.bits

    @property
    def is_finite(self) -> bool:
        return bool(self.mantissa) or not self.exponent

    @property
    def is_nan(self) -> bool:
        return self == Constant.of(math.nan)

    @property
    def is_odd_integer(self) -> bool:
        return bool(self.mantissa) and not self.exponent

    @property
    def is_integer(self) -> bool:
        return self.exponent >= 0  # infinities and NaN have negative ones

    def __int__(self) -> int:
        return int(libmp.to_int(tuple(self)))

    @functools.lru_cache(_REMEMBERED)  # noqa: B019
    def rounded(self, dtype: np.dtype[Any]) -> float:
        """The nearest value of `dtype`, ties to even, subnormals included."""
        negative, mantissa, exponent, bits = self
        if not mantissa:
            return float(libmp.to_float(tuple(self)))
        if dtype.itemsize == _FLOAT64.itemsize and abs(exponent + bits) <= _MAX_NORMAL_MAGNITUDE:
            size = math.ldexp(int(mantissa) / (1 << bits), exponent + bits)  # Python rounds this correctly
            return -size if negative else size
        info = np.finfo(dtype)
        last_place = max(self.magnitude - 1, info.minexp) - info.nmant
        units = 0
        if self.magnitude >= last_place:
            scaled = (0, mantissa, exponent - last_place, bits)
            units = int(libmp.to_int(scaled, libmp.round_nearest))
        overflows = units.bit_length() + last_place > info.maxexp
        size = math.inf if overflows else math.ldexp(units, last_place)
        return -size if negative else size

    def rounding_error(self, dtype: np.dtype[Any]) -> float:
        """The exact value less its rounding to `dtype`, or 0 if that is not finite."""
        if not math.isfinite(rounded := self.rounded(dtype)):
            return 0
        return float(Constant(*libmp.mpf_sub(tuple(self), libmp.from_float(rounded), PRECISION)))

    def __float__(self) -> float:
        return self.rounded(_FLOAT64)


def counting_limit(dtype: np.dtype[Any]) -> int:
    """The size below which `dtype` holds every integer."""
    return 2 << np.finfo(dtype).nmant


def evaluate(function: Callable[..., Any], operands: Sequence[Constant] = ()) -> Constant:
    """Apply a function of `mp` numbers. A pole or a value that is not real gives NaN."""
    with _mp_lock:
        try:
            value = mp.convert(function(*(mp.make_mpf(tuple(operand)) for operand in operands)))
        except ZeroDivisionError:
            value = mp.nan
        result = (mp.nan if value.imag else value.real)._mpf_
    return _without_noise(Constant(*result))


@functools.lru_cache(_REMEMBERED)
def fold(function: Callable[..., Any], *operands: Constant) -> Constant:
    """`evaluate` an operation's exact function, memoised: most formulas share such constants as sqrt(pi)."""
    if raw := _RAW.get(function):
        return _without_noise(Constant(*raw(*operands, PRECISION, libmp.round_nearest)))
    return evaluate(function, operands)


def _without_noise(value: Constant) -> Constant:
    if value.bits <= _SHORT_BITS:
        return value
    short = Constant(*libmp.mpf_pos(tuple(value), _TRUSTED_BITS, libmp.round_nearest))
    return short if short.bits <= _SHORT_BITS else value


def add(left: Any, right: Any) -> Any:
    """The sum, or 0 if all that is left of it is rounding noise."""
    total = left + right
    return mp.zero if abs(total) < mp.ldexp(abs(left), -_TRUSTED_BITS) else total


def equal(left: Any, right: Any) -> bool:
    return not add(left, -right)


def less(left: Any, right: Any) -> bool:
    return bool(add(left, -right) < 0)


def modulo(dividend: Any, divisor: Any) -> Any:
    quotient = dividend / divisor
    integer = mp.nint(quotient) if equal(quotient, mp.nint(quotient)) else mp.floor(quotient)
    return add(dividend, -integer * divisor) if mp.mag(quotient) < _SHORT_BITS else mp.nan


def remainder(dividend: Any, divisor: Any) -> Any:
    return mp.sign(dividend) * modulo(abs(dividend), abs(divisor))


def gamma(x: Any) -> Any:
    if x <= 0 and mp.isint(x):
        return mp.nan
    # At full precision, mpmath spends seconds on its coefficients for all but the closed forms.
    return mp.gamma(x, prec=PRECISION if mp.isint(2 * x) else _GAMMA_BITS)


def erfc(x: Any) -> Any:
    # mpmath's own overflows on huge arguments, where the first asymptotic term is good to 128 bits.
    return mp.erfc(x) if x < 2**64 else mp.exp(-x * x) / (x * mp.sqrt(mp.pi))
