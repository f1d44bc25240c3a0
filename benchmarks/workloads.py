"""The workloads on which speed is judged: what SymPy users really evaluate in batches.

Each builder returns a `Workload`. Expressions are left as SymPy produces them, since
that is how users hand them over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import mpmath
import numpy as np
import sympy as sp

_IN_MPMATH = {
    sp.Add: lambda *terms: mpmath.fsum(terms),
    sp.Mul: lambda *factors: mpmath.fprod(factors),
    sp.Pow: mpmath.power,
    sp.Abs: abs,
}


@dataclass(frozen=True)
class Workload:
    exprs: list[sp.Expr]
    arrays: dict[sp.Symbol, tuple[float, float]]  # one value per point, drawn from this range
    scalars: dict[sp.Symbol, complex] = field(default_factory=dict)  # one value per call

    @property
    def args(self) -> list[sp.Symbol]:
        return [*self.arrays, *self.scalars]

    def inputs(self, n: int, seed: int = 0, dtype: str = "float64") -> list[np.ndarray | float]:
        rng = np.random.default_rng(seed)
        columns = [rng.uniform(lo, hi, n).astype(dtype, copy=False) for lo, hi in self.arrays.values()]
        rounded = (np.array(x, np.result_type(dtype, x)).item() for x in self.scalars.values())
        return [*columns, *rounded]

    def subexpressions(self) -> Iterator[sp.Expr]:
        """Yield each subexpression once, in post-order. SymPy's own walks recurse, and repeat shared ones."""
        seen, pending = set(), [(e, False) for e in self.exprs]
        while pending:
            e, is_ready = pending.pop()
            if is_ready:
                yield e
            elif id(e) not in seen:
                seen.add(id(e))
                pending += [(e, True), *((operand, False) for operand in e.args)]

    def exact(self, inputs: list[np.ndarray | float], points: Sequence[int]) -> np.ndarray:
        """Every output at these points, by mpmath at 40 digits, in shape (outputs, points)."""
        given, values = dict(zip(self.args, inputs, strict=True)), {}
        with mpmath.workdps(40):
            for e in self.subexpressions():
                if e.args:
                    function = _IN_MPMATH.get(e.func) or getattr(mpmath, e.func.__name__)
                    values[id(e)] = list(map(function, *(values[id(operand)] for operand in e.args)))
                elif e.is_Symbol:
                    x = given[e]
                    values[id(e)] = [mpmath.mpmathify(x[i].item() if np.ndim(x) else x) for i in points]
                else:
                    values[id(e)] = [mpmath.mpmathify(e.evalf(40))] * len(points)
        return np.array([values[id(e)] for e in self.exprs], dtype=float)


def repeated(inputs: list[np.ndarray | float], shape: int | tuple[int, ...]) -> list[np.ndarray | float]:
    """Tile small inputs to a large shape, which is much quicker than drawing them."""
    return [np.resize(value, shape) if np.ndim(value) else value for value in inputs]


def ripple() -> Workload:
    """Two transcendentals on two columns: nearly memory-bound."""
    x, y = sp.symbols("x y", real=True)
    return Workload([sp.sin(x) * sp.cos(y) + (x**2 + y**2) / 100], {x: (-9, 9), y: (-9, 9)})


def greeks() -> Workload:
    """Black-Scholes call price with its first and second derivatives."""
    s, k, t, v, r = sp.symbols("S K T sigma r", positive=True)
    d1 = (sp.log(s / k) + (r + v**2 / 2) * t) / (v * sp.sqrt(t))
    d2 = d1 - v * sp.sqrt(t)
    cdf1, cdf2 = ((1 + sp.erf(d / sp.sqrt(2))) / 2 for d in (d1, d2))
    price = s * cdf1 - k * sp.exp(-r * t) * cdf2
    exprs = [price, *(price.diff(a) for a in (s, t, v, r)), price.diff(s, 2), price.diff(s, v)]
    return Workload(exprs, {s: (80, 120), k: (80, 120), t: (0.5, 2), v: (0.2, 0.5)}, {r: 0.03})


def mixture() -> Workload:
    """Log-density of eight Gaussians, whose 24 parameters change on every call of a fit."""
    x = sp.Symbol("x", real=True)
    scalars: dict[sp.Symbol, float] = {}
    density = sp.S.Zero
    for i in range(8):
        w, s = sp.symbols(f"w{i} s{i}", positive=True)
        m = sp.Symbol(f"m{i}", real=True)
        scalars |= {w: 0.125, m: i - 3.5, s: 0.6 + 0.1 * i}
        density += w * sp.exp(-((x - m) ** 2) / (2 * s**2)) / (s * sp.sqrt(2 * sp.pi))
    return Workload([sp.log(density)], {x: (-5, 5)}, scalars)


def polynomial() -> Workload:
    """A dense polynomial of degree 10 in four variables: 1,001 terms that do not factor."""
    xs = sp.symbols("x y z w", real=True)
    monomials = sorted(sp.itermonomials(xs, 10), key=sp.default_sort_key)
    coefficients = np.random.default_rng(1).uniform(0.1, 1, len(monomials))
    expr = sp.Add(*(sp.Float(c) * m for c, m in zip(coefficients, monomials, strict=True)))
    return Workload([expr], dict.fromkeys(xs, (0, 1)))


def kerr() -> Workload:
    """Geodesic accelerations around a spinning black hole, from unsimplified Christoffel symbols."""
    t, r, th, ph, a = sp.symbols("t r theta phi a", real=True)
    q, u = (t, r, th, ph), sp.symbols("u0:4", real=True)
    rho2, delta, s2 = r**2 + a**2 * sp.cos(th) ** 2, r**2 - 2 * r + a**2, sp.sin(th) ** 2
    g = sp.diag(2 * r / rho2 - 1, rho2 / delta, rho2, (r**2 + a**2 + 2 * r * a**2 * s2 / rho2) * s2)
    g[0, 3] = g[3, 0] = -2 * r * a * s2 / rho2
    det = g[0, 0] * g[3, 3] - g[0, 3] ** 2
    inverse = sp.diag(g[3, 3] / det, 1 / g[1, 1], 1 / g[2, 2], g[0, 0] / det)
    inverse[0, 3] = inverse[3, 0] = -g[0, 3] / det

    def christoffel(i: int, j: int, k: int) -> sp.Expr:
        terms = (g[m, j].diff(q[k]) + g[m, k].diff(q[j]) - g[j, k].diff(q[m]) for m in range(4))
        return sum(inverse[i, m] * term for m, term in enumerate(terms)) / 2

    pairs = [(j, k) for j in range(4) for k in range(4)]
    exprs = [-sum(christoffel(i, j, k) * u[j] * u[k] for j, k in pairs) for i in range(4)]
    return Workload(exprs, {r: (3, 20), th: (0.3, 2.8), **dict.fromkeys(u, (-1, 1))}, {a: 0.9})


def pendulum(links: int = 6) -> Workload:
    """Mass matrix and forcing of an n-link pendulum on a cart, by Kane's method."""
    from sympy.physics.mechanics import find_dynamicsymbols, models

    system = models.n_link_pendulum_on_cart(links)
    entries = sp.Matrix([*system.mass_matrix, *system.forcing])
    states = {f: sp.Symbol(f.func.name, real=True) for f in find_dynamicsymbols(entries)}
    entries = entries.xreplace(states)
    used = sorted(entries.free_symbols, key=str)
    arrays = {s: (-3.0, 3.0) for s in used if s in states.values()}
    scalars = {s: 1 + 0.1 * i for i, s in enumerate(used) if s not in arrays}
    return Workload(list(entries), arrays, scalars)


def orbital() -> Workload:
    """Probability density of a superposition of hydrogen states: complex inside, real outside."""
    from sympy.physics.hydrogen import Psi_nlm

    r = sp.Symbol("r", positive=True)
    phi, theta, t = sp.symbols("phi theta t", real=True)
    states = [(2, 1, 1), (3, 2, -1), (4, 3, 2), (5, 2, 0), (6, 4, 3)]
    psi = sum(Psi_nlm(*nlm, r, phi, theta) * sp.exp(sp.I * t / (2 * nlm[0] ** 2)) for nlm in states)
    density = sp.Pow(sp.Abs(psi, evaluate=False), 2, evaluate=False)
    return Workload([density], {r: (0.1, 40), phi: (0, 6.28), theta: (0.1, 3)}, {t: 7.0})


def kinetics() -> Workload:
    """Net rate of 20 modified-Arrhenius reactions and its temperature derivative."""
    temp = sp.Symbol("T", positive=True)
    c = sp.symbols("c0:4", positive=True)
    rng = np.random.default_rng(2)
    rate = sp.S.Zero
    for _ in range(20):
        i, j = rng.integers(0, 4, 2)
        scale, power, energy = rng.uniform(1, 9), rng.uniform(-1, 2), rng.uniform(1e3, 2e4)
        rate += scale * temp**power * sp.exp(-energy / temp) * c[i] * c[j]
    return Workload([rate, rate.diff(temp)], {temp: (800, 2500), **dict.fromkeys(c, (0.1, 1))})


# Run first, so that imports and start-up are not part of any cold time.
WARM_UP = Workload([sp.exp(sp.Symbol("x")) + 1], {sp.Symbol("x"): (0, 1)})
WORKLOADS: dict[str, Callable[[], Workload]] = {
    build.__name__: build
    for build in (ripple, greeks, mixture, polynomial, kerr, pendulum, orbital, kinetics)
}
