"""Large models from physics and algebra, with thousands of operations, written as their users write them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import sympy as sp
from sympy.physics.matrices import msigma
from sympy.polys.matrices import DomainMatrix

from .workloads import WORKLOADS, Workload, pendulum


def ricci() -> Workload:
    """Ricci tensor of a general 4 x 4 metric from its derivatives: 150 columns, short of registers."""
    axes, arrays = range(4), {}

    def column(name: str, *pairs: tuple[int, ...], center: float = 0) -> sp.Symbol:
        symbol = sp.Symbol(name + "_".join("".join(map(str, sorted(p))) for p in pairs), real=True)
        arrays[symbol] = (center - 0.1, center + 0.1)
        return symbol

    g = sp.Matrix(4, 4, lambda i, j: column("g", (i, j), center=(i == j) * (1 if i else -1)))
    inverse = g.adjugate(method="laplace") / g.det(method="laplace")

    def lowered(m: int, i: int, j: int) -> sp.Expr:
        return (column("d", (m, i), (j,)) + column("d", (m, j), (i,)) - column("d", (i, j), (m,))) / 2

    def raised(k: int, i: int, j: int) -> sp.Expr:
        return sum(inverse[k, m] * lowered(m, i, j) for m in axes)

    def riemann(a: int, b: int, c: int, d: int) -> sp.Expr:
        second = column("dd", (a, d), (b, c)) + column("dd", (b, c), (a, d))
        second -= column("dd", (a, c), (b, d)) + column("dd", (b, d), (a, c))
        return second / 2 + sum(
            lowered(m, b, c) * raised(m, a, d) - lowered(m, b, d) * raised(m, a, c) for m in axes
        )

    exprs = [
        sum(inverse[a, c] * riemann(a, i, c, j) for a in axes for c in axes)
        for i in axes
        for j in range(i + 1)
    ]
    return Workload(exprs, arrays)


def chain() -> Workload:
    """The pendulum with 20 links: 462 outputs."""
    return pendulum(20)


def bssn() -> Workload:
    """Einstein's vacuum equations in BSSN form, with 1+log slicing and a Gamma-driver shift.

    The columns are 24 fields and their derivatives. `g`, `A` and all Christoffel symbols are conformal.
    """
    axes, arrays = range(3), {}
    pairs = list(itertools.product(axes, axes))
    slicing, driver, damping = sp.symbols("slicing driver eta", positive=True)

    def column(name: str, *indices: int, center: float = 0) -> sp.Symbol:
        symbol = sp.Symbol(name + "".join(map(str, sorted(indices))), real=True)
        arrays[symbol] = (center - 0.1, center + 0.1)
        return symbol

    def d(field: sp.Symbol, *indices: int) -> sp.Symbol:
        return column(f"{field}_", *indices)

    def matrix(entry: Callable[[int, int], sp.Expr]) -> sp.Matrix:
        return sp.Matrix(3, 3, lambda i, j: entry(*sorted((int(i), int(j)))))

    phi, trace_k, lapse = column("phi"), column("K"), column("alpha", center=1)
    g, a = matrix(lambda i, j: column("g", i, j, center=i == j)), matrix(functools.partial(column, "A"))
    gamma, shift, b = ([column(name, i) for i in axes] for name in ("Gamma", "beta", "B"))
    inverse = g.adjugate(method="laplace") / g.det(method="laplace")
    a_mixed = inverse * a
    a_raised = matrix(lambda i, j: a_mixed[i, :].dot(inverse[:, j]))
    expansion = sum(d(shift[k], k) for k in axes)
    lowered = [matrix(lambda i, j, k=k: (d(g[k, i], j) + d(g[k, j], i) - d(g[i, j], k)) / 2) for k in axes]
    raised = [matrix(lambda i, j, k=k: sum(inverse[k, m] * lowered[m][i, j] for m in axes)) for k in axes]

    def contracted(tensor: sp.Matrix, other: sp.Matrix = inverse) -> sp.Expr:
        return sum(other[i, j] * tensor[i, j] for i, j in pairs)

    def hessian(field: sp.Symbol) -> sp.Matrix:
        return matrix(lambda i, j: d(field, i, j) - sum(raised[k][i, j] * d(field, k) for k in axes))

    def advected(field: sp.Symbol) -> sp.Expr:
        return sum(shift[k] * d(field, k) for k in axes)

    def dragged(tensor: sp.Matrix) -> sp.Matrix:
        """The Lie derivative along the shift, for a density of weight -2/3."""
        stretch = tensor * sp.Matrix(3, 3, lambda k, j: d(shift[k], j))
        return tensor.applyfunc(advected) + stretch + stretch.T - 2 * expansion * tensor / 3

    def conformal_ricci(i: int, j: int) -> sp.Expr:
        def quadratic(m: int, n: int) -> sp.Expr:
            return sum(
                raised[k][m, i] * lowered[j][k, n]
                + raised[k][m, j] * lowered[i][k, n]
                + raised[k][i, n] * lowered[k][m, j]
                for k in axes
            )

        return (
            sum(inverse[m, n] * (quadratic(m, n) - d(g[i, j], m, n) / 2) for m, n in pairs)
            + sum(g[k, i] * d(gamma[k], j) + g[k, j] * d(gamma[k], i) for k in axes) / 2
            + sum(contracted(raised[k]) * (lowered[i][j, k] + lowered[j][i, k]) for k in axes) / 2
        )

    def gamma_rate(i: int) -> sp.Expr:
        return (
            2 * lapse * contracted(raised[i], a_raised)
            + sum(a_raised[i, j] * (12 * lapse * d(phi, j) - 2 * d(lapse, j)) for j in axes)
            - 4 * lapse * sum(inverse[i, j] * d(trace_k, j) for j in axes) / 3
            + advected(gamma[i])
            - sum(gamma[j] * d(shift[i], j) for j in axes)
            + 2 * gamma[i] * expansion / 3
            + sum(inverse[j, k] * d(shift[i], j, k) + inverse[i, j] * d(shift[k], j, k) / 3 for j, k in pairs)
        )

    phi_phi = matrix(lambda i, j: d(phi, i) * d(phi, j))
    phi_lapse = matrix(lambda i, j: d(phi, i) * d(lapse, j) + d(phi, j) * d(lapse, i))
    ricci = matrix(conformal_ricci) - 2 * hessian(phi) + 4 * phi_phi
    ricci -= g * (2 * contracted(hessian(phi)) + 4 * contracted(phi_phi))
    lapse_hessian = hessian(lapse) - 2 * phi_lapse + g * contracted(phi_lapse)
    source = lapse * ricci - lapse_hessian
    g_rate = dragged(g) - 2 * lapse * a
    a_rate = sp.exp(-4 * phi) * (source - g * contracted(source) / 3)
    a_rate += lapse * (trace_k * a - 2 * a * a_mixed) + dragged(a)
    k_rate = lapse * (contracted(a, a_raised) + trace_k**2 / 3) - sp.exp(-4 * phi) * contracted(lapse_hessian)
    exprs = [
        advected(phi) + (expansion - lapse * trace_k) / 6,
        advected(trace_k) + k_rate,
        *(rate[i, j] for rate in (g_rate, a_rate) for i, j in pairs if i <= j),
        *map(gamma_rate, axes),
        advected(lapse) - slicing * lapse * trace_k,
        *(advected(shift[i]) + driver * b[i] for i in axes),
        *(advected(b[i]) + gamma_rate(i) - advected(gamma[i]) - damping * b[i] for i in axes),
    ]
    return Workload(exprs, arrays, {slicing: 2.0, driver: 0.75, damping: 1.4})


def boltzmann() -> Workload:
    """A lattice Boltzmann collision on D3Q27, which relaxes central moments at a rate for each order."""
    velocities = list(itertools.product((-1, 0, 1), repeat=3))
    f = sp.symbols("f:27", positive=True)
    bulk, *by_order = rates = sp.symbols("omega_bulk omega2:7", positive=True)
    density = sum(f)
    u = [sum(c[axis] * f_c for c, f_c in zip(velocities, f, strict=True)) / density for axis in range(3)]

    def central(order: tuple[int, ...]) -> sp.Expr:
        return sum(
            f_c * math.prod((c_i - u_i) ** n for c_i, u_i, n in zip(c, u, order, strict=True))
            for c, f_c in zip(velocities, f, strict=True)
        )

    excess_pressure = (central((2, 0, 0)) + central((0, 2, 0)) + central((0, 0, 2)) - density) / 3

    @functools.cache
    def relaxed(order: tuple[int, ...]) -> sp.Expr:
        equilibrium = 0 if 1 in order else density / 3 ** order.count(2)
        if sum(order) < 2:
            return equilibrium
        moment = central(order) + by_order[sum(order) - 2] * (equilibrium - central(order))
        # The trace of the stress relaxes at the bulk rate instead.
        return moment + (by_order[0] - bulk) * excess_pressure if sorted(order) == [0, 0, 2] else moment

    def restored(velocity: tuple[int, ...], order: tuple[int, ...] = ()) -> sp.Expr:
        """Populations from moments, one axis at a time."""
        if not velocity:
            return relaxed(order)
        k0, k1, k2 = (restored(velocity[1:], (*order, n)) for n in range(3))
        c, v = velocity[0], u[len(order)]
        return (k0 * (v**2 + c * v) + k1 * (2 * v + c) + k2) / 2 if c else k0 * (1 - v**2) - 2 * v * k1 - k2

    weights = [math.prod(1 / 6 if c_i else 2 / 3 for c_i in c) for c in velocities]
    return Workload(
        [restored(c) for c in velocities],
        {f_c: (0.8 * weight, 1.2 * weight) for f_c, weight in zip(f, weights, strict=True)},
        dict(zip(rates, (1.1, 1.8, 1.3, 1.2, 1.4, 1.5), strict=True)),
    )


def amplitude() -> Workload:
    """A massive fermion pair annihilates to three photons: six diagrams, squared and summed over 32 spins.

    The columns are the photons' momenta, less the two that balance. The beams along z follow from them.
    """
    mass, charge = sp.symbols("m e", positive=True)
    x1, y1, z1, x2, y2, z2, z3 = sp.symbols("x1 y1 z1 x2 y2 z2 z3", real=True)
    spatial = [(x1, y1, z1), (x2, y2, z2), (-x1 - x2, -y1 - y2, z3)]
    photons = [sp.Matrix([sp.sqrt(x**2 + y**2 + z**2), x, y, z]) for x, y, z in spatial]
    total = sum(photons, sp.zeros(4, 1))
    plus, minus = total[0] + total[3], total[0] - total[3]
    speed = sp.sqrt(1 - 4 * mass**2 / (plus * minus))
    # Light-cone components E + p_z and E - p_z.
    fermion, antifermion = ((plus * (1 + v) / 2, minus * (1 - v) / 2) for v in (speed, -speed))
    incoming = sp.Matrix([fermion[0] + fermion[1], 0, 0, fermion[0] - fermion[1]]) / 2

    metric, zero = sp.diag(1, -1, -1, -1), sp.zeros(2)
    blocks = [(sp.eye(2), sp.eye(2)), *((msigma(i), -msigma(i)) for i in (1, 2, 3))]
    gammas = [sp.Matrix([[zero, upper], [lower, zero]]) for upper, lower in blocks]  # the chiral basis

    def slashed(vector: sp.Matrix) -> sp.Matrix:
        return sum((gamma * v for gamma, v in zip(gammas, metric * vector, strict=True)), sp.zeros(4))

    def spinors(light_cone: tuple[sp.Expr, sp.Expr], sign: int) -> Iterator[sp.Matrix]:
        forward, backward = map(sp.sqrt, light_cone)
        yield sp.Matrix([backward, 0, sign * forward, 0])
        yield sp.Matrix([0, forward, 0, sign * backward])

    @functools.cache
    def vertex(photon: int, helicity: int) -> sp.Matrix:
        energy, x, y, z = photons[photon]
        transverse = sp.sqrt(x**2 + y**2)
        polar = sp.Matrix([0, x * z, y * z, -(transverse**2)]) / (energy * transverse)
        azimuthal = sp.Matrix([0, -y, x, 0]) / transverse
        return slashed((polar - helicity * sp.I * azimuthal) / sp.sqrt(2))

    def applied(matrix: sp.Matrix, spinor: sp.Matrix) -> sp.Matrix:
        # SymPy's own product takes seconds to prove that whatever it multiplies by zero is finite.
        rows = (zip(row, spinor, strict=True) for row in matrix.tolist())
        return sp.Matrix([sp.Add(*(m * s for m, s in row if 0 not in (m, s))) for row in rows])

    def diagram(v_bar: sp.Matrix, u: sp.Matrix, emissions: tuple[tuple[int, int], ...]) -> sp.Expr:
        line, q = u, incoming
        for photon, helicity in emissions[:-1]:
            q -= photons[photon]
            line = applied(slashed(q) + mass * sp.eye(4), applied(vertex(photon, helicity), line))
            line /= q.dot(metric * q) - mass**2
        return applied(v_bar, applied(vertex(*emissions[-1]), line))[0]

    squares = []
    for u, v, *helicities in itertools.product(spinors(fermion, 1), spinors(antifermion, -1), *[(1, -1)] * 3):
        orderings = itertools.permutations(enumerate(helicities))
        element = sum(diagram(v.T * gammas[0], u, emissions) for emissions in orderings)
        squares.append(sp.Pow(sp.Abs(element, evaluate=False), 2, evaluate=False))
    # No photon is soft or near a beam.
    arrays = {x1: (1, 3), y1: (-2, 2), x2: (-0.5, 2), y2: (1, 3), **dict.fromkeys((z1, z2, z3), (-1, 1))}
    return Workload([charge**6 * sp.Add(*squares) / 4], arrays, {mass: 0.5, charge: 0.3028})


def resultant() -> Workload:
    """The expanded resultant of two general polynomials of degrees 7 and 4: 2,562 terms."""
    a, b = sp.symbols("a:8", real=True), sp.symbols("b:5", real=True)
    rows = [
        [*[0] * shift, *coefficients, *[0] * (count - 1 - shift)]
        for coefficients, count in ((a, 4), (b, 7))
        for shift in range(count)
    ]
    sylvester = DomainMatrix.from_Matrix(sp.Matrix(rows))
    # The characteristic polynomial needs no division, unlike elimination.
    return Workload([sylvester.domain.to_sympy(-sylvester.charpoly()[-1])], dict.fromkeys(a + b, (-1, 1)))


LARGE_WORKLOADS: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (ricci, chain, bssn, boltzmann, amplitude, resultant)
}
ALL_WORKLOADS = WORKLOADS | LARGE_WORKLOADS
