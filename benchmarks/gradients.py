"""Times a likelihood with its gradient, and formulas as PyTorch layers, against JAX and `torch.compile`."""

from __future__ import annotations

import argparse
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

import alkajit
from .calls import row, table
from .machines import MACHINES, Cpu, Gpu, on_host, start_machine
from .peers import Call, jax_function, numpy_lambdify, torch_function, warm_up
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


def both_passes(layer: Any, values: list[Any], count: int) -> Call:
    """A call that returns a layer's first output, and its gradients by the first `count` values."""
    import torch

    values = [value.detach().requires_grad_(number < count) for number, value in enumerate(values)]
    wanted, cotangent = values[:count], torch.ones_like(values[0])
    return lambda: [(first := layer(*values)[0]).detach(), *torch.autograd.grad(first, wanted, cotangent)]


def empty_layer(*values: Any) -> list[Any]:
    """A layer that only adds its arguments. On a few points, it takes the time that PyTorch itself does."""
    return [functools.reduce(operator.add, values)]


def layers(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    import torch

    points, compile = 2**options.log2_points, functools.partial(torch.compile, dynamic=False, fullgraph=True)
    table(
        f"Microseconds for a first output's forward and backward pass, on {power_of_two(points)} points.",
        *("Workload", "Outputs", "Gradients by", "alkajit", "Inside `torch.compile`", "Ratio"),
        *("An empty layer inside it", "torch_compile", "Lead"),
    )
    for name in options.workloads:
        whole, (w, (value, *partials)) = WORKLOADS[name](), with_derivatives(name, lambda w: w.args)
        values, few = (tensors(machine, repeated(w.inputs(PERIOD), size)) for size in (points, 2))
        weights = occurrences(points)
        cases = {(1, len(w.args)): w, (1, len(w.arrays)): w, (len(whole.exprs), len(w.args)): whole}
        for (outputs, count), case in cases.items():
            torch.compiler.reset()
            layer = alkajit.lambdify(case.args, case.exprs)
            contenders = layer, compile(layer), compile(torch_function(case))
            calls = [both_passes(one, values, count) for one in contenders]
            for call in calls:
                # Or a GPU's backward pass runs on another thread, where `warm_up` does not reach.
                with torch.autograd.set_multithreading_enabled(False):
                    warm_up(call)
                for got, expected in zip(call(), [value, *partials], strict=False):
                    if got.ndim:
                        check(got[:PERIOD], expected[:points])
                    else:
                        check(got, weights @ expected, weights @ abs(expected))
            calls.append(both_passes(compile(empty_layer), few, count))
            outside, inside, theirs, empty = microseconds(machine, calls)
            row(
                *(name, outputs, "all" if count == len(w.args) else "arrays"),
                *(f"{outside:,.0f}", f"{inside:,.0f}", f"{inside / outside:.2f}"),
                *(f"{empty:,.0f}", f"{theirs:,.0f}", f"{theirs / outside:.2f}"),
            )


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
