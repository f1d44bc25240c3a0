"""The binary logarithm, exact at powers of two. libdevice's is a rounded multiple of the natural one."""

from alkajit.ir import Op, Term

_NEARLY_INTEGER = 2**-12  # wider than the library's error, and rare enough that the check costs little


def log2(x: Term) -> Term:
    value = x.apply(Op.LOG2)
    integer = (value + 0.5).apply(Op.FLOOR)
    checked = integer.apply(Op.EXP2).equals(x).choose(integer, value)
    return abs(value - integer).below(_NEARLY_INTEGER).choose(checked, value)
