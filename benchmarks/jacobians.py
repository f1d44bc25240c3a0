"""Times Hessians and Jacobians against JAX on a GPU, CasADi on one core, SymPy, and the function itself."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp
from sympy.codegen.matrix_nodes import MatrixSolve

import alkajit
from .calls import medians, row, table
from .first_result import POINTS, first_result
from .jacobian_peers import HESSIAN_PEERS, JACOBIAN_PEERS, Contender, system_of
from .machines import MACHINES, Cpu, Gpu, empty_caches, keep_to_one_core, on_host, start_machine
from .peers import Call, numpy_lambdify
from .reductions import PERIOD, check, microseconds, occurrences, placed, power_of_two
from .size import Job, compile_cost
from .workloads import WARM_UP, Workload, mixture, pendulum, repeated

CHAIN_LINKS = 20
BATCH = 256  # of the tridiagonal systems
STEP = 1e-30  # of the complex-step derivatives that check them


def in_numpy(w: Workload, exprs: Any, inputs: list[Any]) -> np.ndarray:
    """The values of some expressions in the workload's arguments, in shape (expressions, points)."""
    outputs = numpy_lambdify(Workload(list(exprs), w.arrays, w.scalars), inputs)()
    return np.array(np.broadcast_arrays(inputs[0], *outputs)[1:])


def compare(
    machine: Cpu | Gpu,
    options: argparse.Namespace,
    title: str,
    ours: Call,
    peers: dict[str, Callable[[], Contender]],
    expected: np.ndarray,
) -> None:
    """Check each contender's result, or its first points, and print a table of their times."""
    library = "jax" if machine.device == "cuda" else "casadi"
    if not (is_installed := importlib.util.find_spec(library)):
        print(f"{library} is not installed: skipped", file=sys.stderr)
    names = [name for name in peers if is_installed and (options.peers is None or name in options.peers)]
    contenders = [(ours, on_host), *(peers[name]() for name in names)]
    for call, arranged in contenders:
        check(np.asarray(arranged(call()))[..., : expected.shape[-1]], expected)
    own, *theirs = microseconds(machine, [call for call, _ in contenders])
    table(title, "Contender", "Microseconds", "Over alkajit")
    for name, time in zip(["alkajit", *names], [own, *theirs], strict=True):
        row(name, f"{time:,.0f}", f"{time / own:.2f}")


def hessian(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    w, points = mixture(), 2**options.log2_points
    wrt, inputs = list(w.scalars), repeated(w.inputs(PERIOD), points)
    entries = in_numpy(w, sp.hessian(w.exprs[0], wrt), w.inputs(PERIOD))
    f = alkajit.lambdify(w.args, w.exprs[0], device=machine.device).hessian(wrt)
    compare(
        machine,
        options,
        f"The Hessian of `mixture` by {len(wrt)} parameters, summed over {power_of_two(points)} points.",
        functools.partial(f.sum, *placed(machine.for_alkajit, inputs)),
        {name: functools.partial(peer, w, inputs) for name, peer in HESSIAN_PEERS[machine.device].items()},
        (entries @ occurrences(points)).reshape(len(wrt), -1),
    )


def with_states_first(w: Workload) -> tuple[Workload, list[sp.Symbol]]:
    """A pendulum whose arguments start with its states. Its one other array is the force on the cart."""
    states = [symbol for symbol in w.arrays if symbol.name != "F"]
    return Workload(w.exprs, {symbol: w.arrays[symbol] for symbol in states} | w.arrays, w.scalars), states


def jacobian(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    (w, states), points = with_states_first(pendulum()), 2**options.log2_points
    sample = w.inputs(min(PERIOD, points))
    mass, forcing = map(sp.ImmutableMatrix, system_of(w.exprs))
    size, inputs = len(forcing), repeated(sample, points)
    # M a = F gives M a' = F' - M' a.
    values = in_numpy(w, w.exprs, sample).T
    slopes = in_numpy(w, sp.Matrix(w.exprs).jacobian(states), sample).T.reshape(len(values), -1, len(states))
    matrices = values[:, :-size].reshape(-1, size, size)
    solutions = np.linalg.solve(matrices, values[:, -size:, None])[..., 0]
    products = np.einsum("pijs,pj->pis", slopes[:, :-size].reshape(-1, size, size, len(states)), solutions)
    f = alkajit.lambdify(w.args, MatrixSolve(mass, forcing), device=machine.device).jacobian(states)
    peers = JACOBIAN_PEERS[machine.device]
    compare(
        machine,
        options,
        f"The {size} x {len(states)} Jacobian of `pendulum`'s solution, at {power_of_two(points)} points.",
        functools.partial(f, *placed(machine.for_alkajit, inputs)),
        {name: functools.partial(peer, w, inputs, len(states)) for name, peer in peers.items()},
        np.moveaxis(np.linalg.solve(matrices, slopes[:, -size:] - products), 0, -1),
    )


def first(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    def ours(w: Workload, inputs: list[Any]) -> Call:
        return functools.partial(alkajit.lambdify(w.args, w.exprs).jacobian(list(w.arrays)), *inputs)

    def by_sympy(w: Workload, inputs: list[Any]) -> Call:
        entries = sp.Matrix(w.exprs).jacobian(list(w.arrays))
        return numpy_lambdify(Workload(list(entries), w.arrays, w.scalars), inputs)

    def cold(contender: Any, build: Callable[[], Workload], place: Any) -> tuple[float, Any]:
        sp.core.cache.clear_cache()
        w = build()  # for each contender, since SymPy's nodes remember their assumptions
        return first_result(contender, w, placed(place, w.inputs(POINTS)), machine.wait)

    for build in (lambda: WARM_UP, functools.partial(pendulum, options.links)):
        (own, got), (peer, entries) = cold(ours, build, machine.for_alkajit), cold(by_sympy, build, np.array)
        check(got, np.reshape([np.broadcast_to(entry, POINTS) for entry in entries], got.shape))
    title = f"Seconds to the first Jacobian of a pendulum of {options.links} links, at {POINTS:,} points."
    table(title, "Entries", "alkajit", "`Matrix.jacobian` and `lambdify`", "Lead")
    row("{} x {}".format(*got.shape), f"{own:.2f}", f"{peer:.1f}", f"{peer / own:.1f}")


def broyden(left: Any, y: Any, right: Any, exp: Callable[[Any], Any]) -> Any:
    """Broyden's tridiagonal function, which has so little arithmetic that its outputs are all its cost."""
    return (3 - 2 * y) * y - left - 2 * right + 1


def diffusion(left: Any, y: Any, right: Any, exp: Callable[[Any], Any]) -> Any:
    """Heat conduction with a conductivity that grows with the temperature, and an Arrhenius source."""
    return (1 + y * right) * (right - y) - (1 + left * y) * (y - left) + exp(-1 / y)


SYSTEMS = {system.__name__: system for system in (broyden, diffusion)}
STATES: dict[str, Callable[[int], Any]] = {
    "IndexedBase": lambda size: sp.IndexedBase("y", shape=(size,)),
    "MatrixSymbol": lambda size: sp.MatrixSymbol("y", size, 1),
    "symbols": lambda size: sp.symbols(f"y:{size}"),
}


class Tridiagonal:
    """Equations that each read their neighbours, with 0 beyond both ends, as `solve_ivp` takes them."""

    def __init__(self, system: str, state: str, size: int) -> None:
        self._equation, self._state, self._size = SYSTEMS[system], STATES[state](size), size
        y = [0, *(self._state[n] for n in range(size)), 0]
        self._rates = sp.Array([self._equation(*y[n : n + 3], sp.exp) for n in range(size)])

    def function(self, is_jacobian: bool) -> Any:
        f = alkajit.lambdify([sp.Symbol("t"), self._state], self._rates)
        return f.jacobian([self._state], sparse=True) if is_jacobian else f

    def values(self, *batch: int) -> np.ndarray:
        return np.random.default_rng(0).uniform(1, 2, (self._size, *batch))

    def exact(self, is_jacobian: bool, y: np.ndarray) -> np.ndarray:
        padded = np.concatenate([0 * y[:1], y, 0 * y[:1]])
        neighbours = np.array([padded[:-2], y, padded[2:]])
        if not is_jacobian:
            return self._equation(*neighbours, np.exp)
        steps = 1j * STEP * np.eye(3).reshape(3, 3, *[1] * y.ndim)
        bands = [self._equation(*(neighbours + step), np.exp).imag / STEP for step in steps]
        return np.stack(bands, axis=1).reshape(-1, *y.shape[1:])[1:-1]


def first_call(device: str, is_jacobian: bool, *description: Any) -> Job:
    y = (system := Tridiagonal(*description)).values()
    return Job(lambda: system.function(is_jacobian)(0.0, y), lambda: system.exact(is_jacobian, y))


def tridiagonal(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    table(
        f"A function of {options.equations:,} equations, its sparse Jacobian, and their ratio.",
        *("System", "State", "One point, µs", f"{BATCH} points, µs", "First result, ms", "Its peak, MB"),
    )
    for description in [(name, state, options.equations) for name in SYSTEMS for state in options.states]:
        system, pairs = Tridiagonal(*description), []
        functions = [system.function(is_jacobian) for is_jacobian in (False, True)]
        for y, place, repeats in (
            (system.values(), np.array, 100),
            (system.values(BATCH), machine.for_alkajit, 10),
        ):
            state = place(y[:, None] if description[1] == "MatrixSymbol" and y.ndim > 1 else y)
            calls = [functools.partial(f.compile(0.0, state), 0.0, state) for f in functions]
            for is_jacobian, call in enumerate(calls):
                check(call(), system.exact(bool(is_jacobian), y))
            pairs.append([1e6 * seconds for seconds in medians(calls, 7, repeats, machine.wait)])
        costs = [compile_cost("cpu", first_call, is_jacobian, *description) for is_jacobian in (False, True)]
        pairs += [[1e3 * cost.cpu_seconds for cost in costs], [cost.peak_bytes / 1e6 for cost in costs]]
        row(*description[:2], *(f"{own:,.0f}, {derived:,.0f}: {derived / own:.1f}" for own, derived in pairs))


PARTS = {part.__name__: part for part in (hessian, jacobian, first, tridiagonal)}


def main() -> None:
    peers = [name for table in (HESSIAN_PEERS, JACOBIAN_PEERS) for own in table.values() for name in own]
    parser = argparse.ArgumentParser("python -m benchmarks.jacobians", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--on", choices=MACHINES, help="default: the GPU, if there is one")
    parser.add_argument("--peers", nargs="*", choices=dict.fromkeys(peers), help="default: all")
    parser.add_argument("--log2-points", type=int, help="default: 20 on a GPU, 14 on the CPU")
    parser.add_argument("--links", type=int, default=CHAIN_LINKS, help="default: those of `chain`")
    parser.add_argument("--equations", type=int, default=2000, help="of the tridiagonal systems")
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES), help="of those systems")
    options = parser.parse_args()
    if (name := options.on or ("gpu" if alkajit.device_count() else "cpu")) == "cpu":
        keep_to_one_core()
    with empty_caches():
        machine = start_machine(name)
        options.log2_points = options.log2_points or machine.log2_points_if_large
        print(f"{machine.name}; float64.")
        for part in options.parts:
            PARTS[part](machine, options)


if __name__ == "__main__":
    main()
