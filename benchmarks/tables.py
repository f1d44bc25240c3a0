"""Times a sum's gradient by a table that is indexed at run time, against PyTorch's and JAX's indexing."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

import alkajit
from .calls import row, table
from .machines import MACHINES, Cpu, Gpu, on_host, start_machine
from .peers import Call
from .reductions import check, microseconds, placed, power_of_two

x, y = sp.symbols("x y")
i, j, k, n = sp.symbols("i j k n", integer=True)


class Model(NamedTuple):
    """A formula of a table and further arguments, with its values and its twin in a peer's own operations."""

    table: sp.IndexedBase
    args: list[Any]
    expr: Any
    values: list[Any]
    twin: Callable[
        ..., Any
    ]  # takes `torch` or `jax.numpy`, a conversion to integers, the table and the values


def groups(entries: int, points: int, random: np.random.Generator, arrange: Any = np.asarray) -> Model:
    c, values = _table(entries), [arrange(random.integers(0, entries, points)), random.random(points)]
    return Model(
        c, [i, x], sp.exp(c[i]) - x * c[i], values, lambda m, _, c, i, x: m.exp(own := c[i]) - x * own
    )


def sorted_groups(entries: int, points: int, random: np.random.Generator) -> Model:
    return groups(entries, points, random, np.sort)


def one_group(entries: int, points: int, random: np.random.Generator) -> Model:
    return groups(entries, points, random, np.zeros_like)


def embedding(entries: int, points: int, random: np.random.Generator) -> Model:
    rows, width = max(entries // 32, 1), min(entries, 32)
    c, count = _table(rows, width), points // width
    values = [random.integers(0, rows, (count, 1)), np.arange(width), random.random((count, width))]
    return Model(c, [i, j, x], sp.tanh(c[i, j]) * x, values, lambda m, _, c, i, j, x: m.tanh(c[i[:, 0]]) * x)


def linear(entries: int, points: int, random: np.random.Generator) -> Model:
    def formula(at: Any, c: Any, x: Any, y: Any) -> Any:
        return (c[at] * (1 + at - x) + c[at + 1] * (x - at) - y) ** 2

    c, values = _table(entries), [random.uniform(0, entries - 1, points), random.random(points)]
    twin = lambda m, floor, c, x, y: formula(floor(x), c, x, y)  # noqa: E731
    return Model(c, [x, y], formula(sp.floor(x), c, x, y), values, twin)


def bilinear(entries: int, points: int, random: np.random.Generator) -> Model:
    def formula(a: Any, b: Any, c: Any, x: Any, y: Any) -> Any:
        low, high = (c[at, b] * (1 + b - y) + c[at, b + 1] * (y - b) for at in (a, a + 1))
        return (low * (1 + a - x) + high * (x - a)) ** 2

    side = math.isqrt(entries)
    c, values = _table(side, side), list(random.uniform(0, side - 1, (2, points)))
    twin = lambda m, floor, c, x, y: formula(floor(x), floor(y), c, x, y)  # noqa: E731
    return Model(c, [x, y], formula(sp.floor(x), sp.floor(y), c, x, y), values, twin)


def window(entries: int, points: int, random: np.random.Generator) -> Model:
    """Gaussians on a few neighbouring knots, whose number is an argument."""

    def twin(m: Any, floor: Any, c: Any, x: Any, n: int) -> Any:
        return sum(c[at] * m.exp(-((x - at) ** 2)) for at in (floor(x) + k for k in range(n + 1))) ** 2

    c, at = _table(entries), sp.floor(x) + k
    expr = sp.Sum(c[at] * sp.exp(-((x - at) ** 2)), (k, 0, n)) ** 2
    return Model(c, [x, n], expr, [random.uniform(0, entries - 4, points // 4), 3], twin)


def series(entries: int, points: int, random: np.random.Generator) -> Model:
    """A cosine series, as long as the number of points allows. Its angles' multiples are exact."""
    c = _table(terms := min(entries, 2 * math.isqrt(points)))
    values = [random.integers(0, 2**20, 4 * points // terms) / 2**20, terms, np.arange(terms)]
    expr = sp.Sum(c[k] * sp.cos(k * x), (k, 0, n - 1)) ** 2
    args = [x, n, sp.IndexedBase("orders")]  # only the peers read the last
    return Model(c, args, expr, values, lambda m, _, c, x, n, k: (m.cos(x[:, None] * k) @ c) ** 2)


def pairs(entries: int, points: int, random: np.random.Generator) -> Model:
    """Softened gravity among bodies in a plane. Their number is limited by that of the points."""

    def twin(m: Any, _: Any, c: Any, i: Any, n: int) -> Any:
        return 1 / m.sqrt(1 + sum((c[i, axis][:, None] - c[:, axis]) ** 2 for axis in range(2)))

    bodies = min(entries // 2, 2 * math.isqrt(points))
    c = _table(bodies, 2)
    expr = sp.Sum(1 / sp.sqrt(1 + sum((c[i, axis] - c[k, axis]) ** 2 for axis in range(2))), (k, 0, n - 1))
    return Model(c, [i, n], expr, [np.arange(bodies), bodies], twin)


MODELS = {
    one.__name__: one
    for one in (groups, sorted_groups, one_group, embedding, linear, bilinear, window, series, pairs)
}


def _table(*shape: int) -> sp.IndexedBase:
    return sp.IndexedBase("c", shape=shape)


def contenders(machine: Cpu | Gpu, name: str, entries: int, points: int) -> list[Call]:
    """Checked calls that give the gradient: `value_and_grad`, ours in PyTorch, PyTorch's own, and JAX's."""
    import jax
    import torch

    jax.config.update("jax_enable_x64", True)
    model = MODELS[name](entries, points, random := np.random.default_rng(0))
    values = [random.random(tuple(map(int, model.table.shape))), *model.values]
    f = alkajit.lambdify([model.table, *model.args], model.expr, device=machine.device)
    g, own = f.value_and_grad([model.table]), placed(machine.for_alkajit, values)
    weights, *tensors = placed(lambda array: torch.from_numpy(array).to(machine.device), values)
    weights.requires_grad_()
    in_torch = functools.partial(model.twin, torch, torch.Tensor.long, weights, *tensors)

    def in_jax(arrays: list[Any], weights: Any) -> Any:
        rest = [array if np.ndim(value) else value for array, value in zip(arrays, model.values, strict=True)]
        return model.twin(jax.numpy, lambda x: x.astype(int), weights, *rest).sum()

    on_jax, both = placed(jax.numpy.asarray, values), jax.jit(jax.value_and_grad(in_jax, 1))
    calls = [
        lambda: g.sum(*own)[1:],
        lambda: torch.autograd.grad(f.sum(weights, *tensors), weights),
        lambda: torch.autograd.grad(in_torch().sum(), weights),
        lambda: list(both(on_jax[1:], on_jax[0])[1:]),
    ]
    expected = on_host(calls[-1]()[0])
    for call in calls[:2]:
        check(call()[0], expected)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tables", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--entries", nargs="+", type=int, default=[10, 1000, 10**6])
    parser.add_argument("--on", choices=MACHINES, help="default: the GPU, if there is one")
    parser.add_argument("--log2-points", type=int, help="default: 23 on a GPU, 18 on the CPU")
    options = parser.parse_args()
    machine = start_machine(options.on or ("gpu" if alkajit.device_count() else "cpu"))
    points = 2 ** (options.log2_points or machine.log2_points)
    print(f"{machine.name}; float64.")
    title = f"Microseconds for a sum over about {power_of_two(points)} points, and its gradient by a table."
    table(title, "Model", "Entries", "`value_and_grad`", "In PyTorch", "PyTorch's own", "`jax.jit`")
    for name in options.models:
        for entries in options.entries:
            times = microseconds(machine, contenders(machine, name, entries, points), repeats=2)
            row(name, f"{entries:,}", *(f"{time:,.0f}" for time in times))


if __name__ == "__main__":
    main()
