"""The binary logarithm, whole at every power of two. libdevice's is a rounded multiple of the natural one."""

from alkajit.ir import Op, Term

_NEARLY_WHOLE = 2**-12  # wider than the library's error, and rare enough that the check costs little


def log2(x: Term) -> Term:
    value = x.apply(Op.LOG2)
    whole = (value + 0.5).apply(Op.FLOOR)
    checked = whole.apply(Op.EXP2).equals(x).choose(whole, value)
    return abs(value - whole).below(_NEARLY_WHOLE).choose(checked, value)
