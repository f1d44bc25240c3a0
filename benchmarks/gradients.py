"""Times a likelihood with its gradient, and formulas as PyTorch layers, against JAX and `torch.compile`."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

import alkajit
from .calls import row, table
from .machines import MACHINES, Cpu, Gpu, on_host, start_machine
from .peers import Call, jax_function, numpy_lambdify, torch_function
from .reductions import PERIOD, check, microseconds, occurrences, placed, power_of_two
from .workloads import WORKLOADS, Workload, repeated


def with_derivatives(name: str, wrt: Callable[[Workload], list[Any]]) -> tuple[Workload, list[np.ndarray]]:
    """A workload's first output, and its reference value and derivatives on one period of inputs."""
    w = WORKLOADS[name]()
    value = w.exprs[0]
    oracle = Workload([value, *(sp.diff(value, symbol) for symbol in wrt(w))], w.arrays, w.scalars)
    return Workload([value], w.arrays, w.scalars), numpy_lambdify(oracle, w.inputs(PERIOD))()


def tensors(machine: Cpu | Gpu, inputs: list[Any]) -> list[Any]:
    import torch

    return [torch.tensor(value, dtype=torch.float64, device=machine.device) for value in inputs]


def alkajit_likelihood(machine: Cpu | Gpu, w: Workload, inputs: list[Any]) -> Call:
    f = alkajit.lambdify(w.args, w.exprs[0], device=machine.device).value_and_grad([list(w.scalars)])
    return functools.partial(f.sum, *placed(machine.for_alkajit, inputs))


def jax_jit(machine: Cpu | Gpu, w: Workload, inputs: list[Any]) -> Call:
    """The likelihood in JAX. Its parameters are separate device scalars, with which XLA fuses best."""
    import jax

    f, columns = jax_function(w, np.float64), len(w.arrays)
    both = jax.jit(jax.value_and_grad(lambda parameters, data: f(*data, *parameters)[0].sum()))
    values = list(map(jax.numpy.asarray, inputs))
    return lambda: list(both(values[columns:], values[:columns]))


def torch_compile(machine: Cpu | Gpu, w: Workload, inputs: list[Any]) -> Call:
    import torch

    f, values = torch_function(w), tensors(machine, inputs)
    parameters = [value.requires_grad_() for value in values[len(w.arrays) :]]
    compiled = torch.compile(lambda *values: f(*values)[0].sum(), dynamic=False, fullgraph=True)
    return lambda: ((total := compiled(*values)).detach(), torch.autograd.grad(total, parameters))


def torch_compile_both(machine: Cpu | Gpu, w: Workload, inputs: list[Any]) -> Call:
    """The likelihood with its forward and backward pass in one graph, so nothing is saved between them."""
    import torch

    f, columns, values = torch_function(w), len(w.arrays), tensors(machine, inputs)
    both = torch.func.grad_and_value(lambda parameters, data: f(*data, *parameters)[0].sum())
    compiled = torch.compile(both, dynamic=False, fullgraph=True)
    return lambda: compiled(values[columns:], values[:columns])[::-1]


PEERS = {peer.__name__: peer for peer in (jax_jit, torch_compile, torch_compile_both)}


def likelihood(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    points = 2**options.log2_points
    w, (value, *partials) = with_derivatives("mixture", lambda w: list(w.scalars))
    inputs, weights = repeated(w.inputs(PERIOD), points), occurrences(points)
    calls = [make(machine, w, inputs) for make in (alkajit_likelihood, *map(PEERS.get, options.peers))]
    for total, gradient in (call() for call in calls):
        check(total, weights @ value)
        check(np.array(list(map(on_host, gradient))), np.array(partials) @ weights, points)
    plain = alkajit.lambdify(w.args, w.exprs[0], device=machine.device)
    alone, ours, *theirs = microseconds(
        machine, [functools.partial(plain.sum, *placed(machine.for_alkajit, inputs)), *calls]
    )
    table(
        f"Microseconds for the sum over {power_of_two(points)} points, and its {len(partials)} derivatives.",
        *("Workload", "Value alone", "With the gradient", "Ratio", *options.peers, "Lead"),
    )
    speedup = f"{min(theirs) / ours:.2f}" if theirs else ""
    row(
        "mixture",
        f"{alone:,.0f}",
        f"{ours:,.0f}",
        f"{ours / alone:.2f}",
        *(f"{t:,.0f}" for t in theirs),
        speedup,
    )


def layers(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    import torch

    points = 2**options.log2_points
    title = f"Microseconds for a first output's forward and backward pass, on {power_of_two(points)} points."
    table(title, "Workload", "Gradients by", "alkajit", "Inside `torch.compile`", "torch_compile", "Lead")
    for name in options.workloads:
        w, (value, *partials) = with_derivatives(name, lambda w: w.args)
        values = tensors(machine, repeated(w.inputs(PERIOD), points))
        cotangent, weights = torch.ones_like(values[0]), occurrences(points)
        ours, theirs = alkajit.lambdify(w.args, w.exprs), torch_function(w)

        def both_passes(
            layer: Any, wanted: list[Any], values: Any = values, seed: Any = cotangent
        ) -> list[Any]:
            (output,) = layer(*values)
            return [output.detach(), *torch.autograd.grad(output, wanted, seed)]

        for count, label in {len(w.args): "all", len(w.arrays): "arrays"}.items():
            torch.compiler.reset()
            wanted = [tensor.requires_grad_(number < count) for number, tensor in enumerate(values)][:count]
            compiled = [torch.compile(f, dynamic=False, fullgraph=True) for f in (ours, theirs)]
            calls = [functools.partial(both_passes, layer, wanted) for layer in (ours, *compiled)]
            for call in calls:
                for got, expected in zip(call(), [value, *partials], strict=False):
                    if got.ndim:
                        check(got[:PERIOD], expected[:points])
                    else:
                        check(got, weights @ expected, weights @ abs(expected))
            times = microseconds(machine, calls)
            row(name, label, *(f"{time:,.0f}" for time in times), f"{times[-1] / times[0]:.2f}")


PARTS = {part.__name__: part for part in (likelihood, layers)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gradients", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["greeks"], help="as layers")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="of the likelihood")
    parser.add_argument("--on", choices=MACHINES, help="default: the GPU, if there is one")
    parser.add_argument("--log2-points", type=int, help="default: 23 on a GPU, 18 on the CPU")
    options = parser.parse_args()
    machine = start_machine(options.on or ("gpu" if alkajit.device_count() else "cpu"))
    options.log2_points = options.log2_points or machine.log2_points
    print(f"{machine.name}; float64.")
    for name in options.parts:
        PARTS[name](machine, options)


if __name__ == "__main__":
    main()
