"""Elliptic integrals, and Lambert's W."""

import math

from alkajit.errors import UnsupportedError
from alkajit.frontend.functions.complex_numbers import Complex, choose
from alkajit.frontend.functions.spec import FunctionSpec, direct
from alkajit.ir import Op, Term
from alkajit.ir.analysis.ranges import ANY, Range

_UP_TO_ONE = Range(high=1)


def _by_arity(*ops: Op, real_on: dict[int, list[Range]]) -> FunctionSpec:
    by_arity = {len(op.spec.operands): op for op in ops}
    return FunctionSpec(lambda x, *more: x.apply(by_arity[1 + len(more)], *more), None, real_on, (*real_on,))


def _continued_k(m: Term) -> Complex:
    """Continue K(m) to m > 1, from below the cut (DLMF 19.7.3)."""
    real = (1 / (1 - m)).apply(Op.ELLIPTIC_K) / (m - 1).apply(Op.SQRT)
    return choose(m > 1, Complex(real, -(1 - m).apply(Op.ELLIPTIC_K)), m.apply(Op.ELLIPTIC_K))


def _lambert_w(x: Term, branch: Term | None = None) -> Term:
    principal, lower = x.apply(Op.LAMBERT_W), x.apply(Op.LAMBERT_W_LOWER)
    if branch is None:
        return principal
    if branch.constant is not None and float(branch.constant) not in (0, -1):
        raise UnsupportedError(
            f"LambertW on branch {float(branch.constant):g} is not supported",
            "Only branches 0 and -1 are real.",
        )
    return branch.equals(0).choose(principal, branch.equals(-1).choose(lower, math.nan))


SPECS: dict[str, FunctionSpec] = {
    "elliptic_k": direct(Op.ELLIPTIC_K, real_on=_UP_TO_ONE, continued=_continued_k),
    "elliptic_f": direct(Op.INCOMPLETE_F, real_on=[ANY, _UP_TO_ONE]),
    "elliptic_e": _by_arity(Op.ELLIPTIC_E, Op.INCOMPLETE_E, real_on={1: [_UP_TO_ONE], 2: [ANY, _UP_TO_ONE]}),
    "elliptic_pi": _by_arity(
        Op.ELLIPTIC_PI, Op.INCOMPLETE_PI, real_on={2: [_UP_TO_ONE] * 2, 3: [_UP_TO_ONE, ANY, _UP_TO_ONE]}
    ),
    "LambertW": FunctionSpec(_lambert_w, None, [Range(-1 / math.e), Range(0, 0)], (1, 2)),
}
