"""Builds the error, with a remedy, for a SymPy node that has no lowering rule."""

import sympy as sp

from alkajit.errors import AlkajitError, UnsupportedError
from alkajit.frontend.reading.sympy_dag import described

_REWRITE = "Rewrite it in supported functions: try expr.doit(), expr.rewrite(exp) or expr.rewrite(gamma)."
_REMEDIES = {
    sp.Derivative: (
        "Declare its symbols real=True before you differentiate, call .doit(), or list it as an argument."
    ),
    sp.Integral: "Call .doit() for a closed form, or compile the integrand and pass it to scipy.integrate.",
    sp.DiracDelta: "Replace it by 0 where its spike does not matter: expr.replace(DiracDelta, lambda *a: 0).",
    sp.Limit: "Call .doit() on the expression.",
    sp.Order: "Call .removeO() on the series.",
    sp.Lambda: "Pass its variables and its expression: lambdify(f.variables, f.expr).",
    sp.Set: "Pass a list of its members.",
}


def refusal(expr: sp.Basic) -> AlkajitError:
    if isinstance(expr, sp.core.function.AppliedUndef):
        return UnsupportedError(
            f"the function {expr.name} is undefined",
            f"List the call as an argument, or define it: modules={{{expr.name!r}: Lambda(...)}}.",
        )
    if isinstance(expr, sp.AtomicExpr) and hasattr(expr, "dimension"):
        return UnsupportedError(f"the expression has the unit {expr}", "Divide the units out.")
    subject = f"the unevaluated {described(expr)}" if isinstance(expr, sp.Derivative) else type(expr).__name__
    remedy = next((remedy for kind, remedy in _REMEDIES.items() if isinstance(expr, kind)), _REWRITE)
    return UnsupportedError(f"{subject} is not supported", remedy)
