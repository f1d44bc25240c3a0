"""The remainder with the divisor's sign, exactly as Python's `%` gives it."""

from alkajit.ir import Op, Term

# Up to here the rounded quotient is off by at most 1, in either precision. fmod is exact, but slow.
_MAX_QUICK_QUOTIENT = 2**22


def modulo(dividend: Term, divisor: Term) -> Term:
    quotient = (dividend / divisor).apply(Op.FLOOR)
    quick = (-quotient).apply(Op.FMA, divisor, dividend)
    is_exact = (abs(quotient) < _MAX_QUICK_QUOTIENT) & quick.apply(Op.IS_NUMBER)
    remainder = is_exact.choose(quick, dividend.apply(Op.FMOD, divisor))
    has_wrong_sign = ((remainder < 0) & (divisor > 0)) | ((remainder > 0) & (divisor < 0))
    magnitude = abs(has_wrong_sign.choose(remainder + divisor, remainder))
    return (divisor < 0).choose(-magnitude, magnitude)  # a zero takes the divisor's sign too
