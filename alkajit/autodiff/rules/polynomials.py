"""Derivatives of orthogonal polynomials (DLMF 18.9) and spherical harmonics, with no cancelling 1 - x**2."""

from alkajit.ir import Op, Term
from alkajit.special.integers import reflected_degree
from .toolkit import Partial, Rule, is_zero, refused, weighted


def _unless_constant(n: Term, partial: Term) -> Term:
    return (n > 0).choose(partial, 0)


def _legendre(_: Term, n: Term, x: Term) -> Term:
    return (reflected_degree(n) - 1).apply(Op.GEGENBAUER, 1.5, x)


def _chebyshev_second(_: Term, n: Term, x: Term) -> Term:
    return (abs(n + 1) - 2).apply(Op.GEGENBAUER, 2, x) * (n < 0).choose(-2, 2)


def _hermite(op: Op, factor: int) -> Partial:
    def partial(value: Term, n: Term, x: Term) -> Term:
        is_lowest = n.equals(-2)
        beside = (n + is_lowest.choose(1, -1)).apply(op, x)
        return is_lowest.choose(factor * x * value - beside, weighted(factor * n, beside))

    return partial


def _laguerre(value: Term, n: Term, a: Term, x: Term) -> Term:
    """The Laguerre function's derivative by x. For n < 0 and a = 0, L(n, x) is exp(x)*L(-1 - n, -x)."""
    is_reflected = (n < 0) & a.equals(0)
    degree = is_reflected.choose(-1 - n, n)
    lower = _unless_constant(degree, (degree - 1).apply(Op.LAGUERRE, a + 1, is_reflected.choose(-x, x)))
    return is_reflected.choose(value + x.apply(Op.EXP) * lower, -lower)


def _jacobi(_: Term, n: Term, a: Term, b: Term, x: Term) -> Term:
    return _unless_constant(n, (n + a + b + 1) * 0.5 * (n - 1).apply(Op.JACOBI, a + 1, b + 1, x))


def _associated(value: Term, n: Term, m: Term, x: Term) -> Term:
    """d/dx of the associated Legendre function (DLMF 14.10.4). At ±1, 0 or infinite unless |m| is 0 or 2."""
    n, square = reflected_degree(n), (1 - x) * (1 + x)
    general = ((n + 1) * x * value - (n - m + 1) * (n + 1).apply(Op.ASSOCIATED_LEGENDRE, m, x)) / square
    general = general.patched(is_zero(square) & ((abs(m) > 2) | (m > n)), 0)
    second = 15 * square * (n - 3).apply(Op.GEGENBAUER, 3.5, x) - 6 * x * (n - 2).apply(Op.GEGENBAUER, 2.5, x)
    second /= (m < 0).choose((n - 1) * n * (n + 1) * (n + 2), 1)
    return m.equals(0).choose(_legendre(value, n, x), abs(m).equals(2).choose(second, general))


def _harmonic_amplitude(_: Term, n: Term, m: Term, angle: Term) -> Term:
    """The derivative of a spherical harmonic's amplitude by the polar angle, from the ladder operators."""
    higher, lower = (
        ((n - m * step) * (n + m * step + 1)).apply(Op.MAX, 0).apply(Op.SQRT)
        * n.apply(Op.HARMONIC_AMPLITUDE, m + step, angle)
        for step in (1, -1)
    )
    return (higher - lower) * angle.apply(Op.SIN).below(0).choose(-0.5, 0.5)  # the sine's sign, + at 0


RULES: dict[Op, Rule] = {
    Op.LEGENDRE: (refused("legendre", "degree"), _legendre),
    Op.ASSOCIATED_LEGENDRE: (
        refused("assoc_legendre", "degree"),
        refused("assoc_legendre", "order"),
        _associated,
    ),
    Op.HARMONIC_AMPLITUDE: (
        refused("Ynm or Znm", "degree"),
        refused("Ynm or Znm", "order"),
        _harmonic_amplitude,
    ),
    Op.CHEBYSHEV_T: (refused("chebyshevt", "degree"), lambda r, n, x: n * (n - 1).apply(Op.CHEBYSHEV_U, x)),
    Op.CHEBYSHEV_U: (refused("chebyshevu", "degree"), _chebyshev_second),
    Op.HERMITE: (refused("hermite", "degree"), _hermite(Op.HERMITE, 2)),
    Op.HERMITE_PROBABILISTS: (refused("hermite_prob", "degree"), _hermite(Op.HERMITE_PROBABILISTS, 1)),
    Op.LAGUERRE: (
        refused("assoc_laguerre or laguerre", "degree"),
        refused("assoc_laguerre", "parameter"),
        _laguerre,
    ),
    Op.GEGENBAUER: (
        refused("gegenbauer", "degree"),
        refused("gegenbauer", "parameter"),
        lambda r, n, a, x: 2 * a * (n - 1).apply(Op.GEGENBAUER, a + 1, x),
    ),
    Op.JACOBI: (
        refused("jacobi", "degree"),
        refused("jacobi", "parameter a"),
        refused("jacobi", "parameter b"),
        _jacobi,
    ),
}
