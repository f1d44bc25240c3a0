"""Hessians and Jacobians in JAX and CasADi, in each way that an expert would try.

A peer takes a `Workload` and its inputs as NumPy arrays. It returns a call, and the function that puts that
call's result in alkajit's layout, which is not timed. A Hessian is that of the workload's sum by its scalars.
A Jacobian is that of the solution of a linear system, whose matrix and right side are the workload's outputs.
"""

from __future__ import annotations

import functools
import math
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sympy as sp

from .peers import Call, jax_function
from .workloads import Workload

Contender = tuple[Call, Callable[[Any], Any]]


def system_of(entries: Sequence[Any]) -> tuple[list[list[Any]], list[Any]]:
    """Split a workload's outputs into the rows of a square matrix, and a right side."""
    size = math.isqrt(len(entries))
    return [list(entries[size * row : size * (row + 1)]) for row in range(size)], list(entries[size**2 :])


def eliminated(matrix: list[list[Any]], right: list[Any]) -> list[Any]:
    """Solve a symmetric positive definite system entry by entry, without pivots, on its upper triangle."""
    size, inverses = len(right), []
    for pivot in range(size):
        inverses.append(1 / matrix[pivot][pivot])
        for row in range(pivot + 1, size):
            factor = matrix[pivot][row] * inverses[pivot]
            right[row] = right[row] - factor * right[pivot]
            for column in range(row, size):
                matrix[row][column] = matrix[row][column] - factor * matrix[pivot][column]
    for row in reversed(range(size)):
        known = sum(matrix[row][column] * right[column] for column in range(row + 1, size))
        right[row] = (right[row] - known) * inverses[row]
    return right


def _jitted(function: Callable[..., Any], inputs: Sequence[Any]) -> Call:
    import jax

    jitted, values = jax.jit(function), list(map(jax.numpy.asarray, inputs))
    return lambda: jax.tree.leaves(jitted(*values))


def _jax_hessian(w: Workload, inputs: list[Any], hessian: Callable[..., Any]) -> Contender:
    f, columns = jax_function(w, np.float64), len(w.arrays)
    function = functools.partial(hessian, lambda parameters, data: f(*data, *parameters)[0])
    call = _jitted(lambda vector, *data: function(vector, data), [inputs[columns:], *inputs[:columns]])
    return call, lambda leaves: leaves[0]


def hessian_of_sum(w: Workload, inputs: list[Any]) -> Contender:
    import jax

    return _jax_hessian(w, inputs, lambda f, p, data: jax.hessian(lambda p: f(p, data).sum())(p))


def sum_of_hessians(w: Workload, inputs: list[Any]) -> Contender:
    import jax

    return _jax_hessian(w, inputs, lambda f, p, data: jax.vmap(jax.hessian(f), (None, 0))(p, data).sum(0))


def hessian_by_columns(w: Workload, inputs: list[Any]) -> Contender:
    """One `jvp` of the gradient for each parameter, so that known zeros and the upper half cost nothing."""
    import jax

    f, columns = jax_function(w, np.float64), len(w.arrays)

    def lower_half(*values: Any) -> Any:
        data, p, entries = values[:columns], list(values[columns:]), []
        gradient = jax.grad(lambda p: f(*data, *p)[0].sum())
        for n, value in enumerate(p):
            entries += jax.jvp(lambda v, n=n: gradient([*p[:n], v, *p[n + 1 :]])[n:], [value], [1.0])[1]
        return jax.numpy.stack(entries)

    return _jitted(lower_half, inputs), lambda leaves: _symmetric(leaves[0], len(w.scalars))


def _symmetric(half: Any, size: int) -> np.ndarray:
    """The matrix whose upper triangle has these entries, row by row."""
    matrix, (rows, columns) = np.empty((size, size)), np.triu_indices(size)
    matrix[rows, columns] = matrix[columns, rows] = np.ravel(half)
    return matrix


def _vmapped_jacfwd(w: Workload, inputs: list[Any], states: int, solve: Callable[..., Any]) -> Contender:
    import jax

    f, columns = jax_function(w, np.float64), len(w.arrays)
    point = jax.jacfwd(lambda state, *others: solve(*system_of(f(*state, *others))))
    axes = [1, *[0] * (columns - states), *[None] * len(w.scalars)]
    call = _jitted(jax.vmap(point, axes), [np.array(inputs[:states]), *inputs[states:]])
    return call, lambda leaves: np.moveaxis(np.asarray(leaves[0]), 0, -1)


def jacfwd_of_solve(w: Workload, inputs: list[Any], states: int) -> Contender:
    import jax.numpy as jnp

    return _vmapped_jacfwd(w, inputs, states, lambda a, b: jnp.linalg.solve(jnp.array(a), jnp.array(b)))


def jacfwd_unrolled(w: Workload, inputs: list[Any], states: int) -> Contender:
    import jax.numpy as jnp

    return _vmapped_jacfwd(w, inputs, states, lambda a, b: jnp.array(eliminated(a, b)))


def jacobian_by_columns(w: Workload, inputs: list[Any], states: int) -> Contender:
    """One `jvp` of the unrolled solve for each state, on whole arrays. Each entry is an array of its own."""
    import jax

    f = jax_function(w, np.float64)

    def columns(*values: Any) -> Any:
        def solution(n: int, state: Any) -> list[Any]:
            return eliminated(*system_of(f(*values[:n], state, *values[n + 1 :])))

        ones = jax.numpy.ones_like(values[0])
        return [jax.jvp(functools.partial(solution, n), [values[n]], [ones])[1] for n in range(states)]

    def arranged(leaves: list[Any]) -> np.ndarray:
        return np.array(leaves).reshape(states, -1, len(inputs[0])).swapaxes(0, 1)

    return _jitted(columns, inputs), arranged


def _in_casadi(w: Workload) -> tuple[Any, Any, list[Any]]:
    """The workload as SX: the vectors of its arrays and of its scalars, and its outputs."""
    import casadi

    names = {name: getattr(casadi, name) for name in ("sin", "cos", "exp", "log", "sqrt")}
    f = sp.lambdify(w.args, w.exprs, [names, "math"], cse=True)
    data, parameters = casadi.SX.sym("x", len(w.arrays)), casadi.SX.sym("p", len(w.scalars))
    return data, parameters, f(*casadi.vertsplit(data), *casadi.vertsplit(parameters))


def _mapped(
    data: Any, parameters: Any, result: Any, inputs: list[Any], is_summed: bool, is_compiled: bool
) -> Call:
    """Map an SX over the points. The work on parameters alone is done once, and no array is converted."""
    import casadi

    points = np.stack(inputs[: data.numel()], axis=1)
    result, symbols, hoisted = casadi.extract_parametric(casadi.cse(result), parameters)
    once = casadi.Function("once", [parameters], [casadi.vertcat(parameters, *hoisted)], {"cse": True})
    point = casadi.Function("point", [data, casadi.vertcat(parameters, *symbols)], [result], {"cse": True})
    each = point.map("each", "serial", len(points), [1], [0] if is_summed else [])
    x, p = casadi.MX.sym("x", data.numel(), len(points)), casadi.MX.sym("p", parameters.numel())
    whole = casadi.Function("whole", [x, p], [each(x, once(p))])
    if is_compiled:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (generator := casadi.CodeGenerator("whole.c")).add(whole)
            source, library = generator.generate(f"{folder}/"), str(Path(folder, "whole.so"))
            flags = "-O3", "-march=native", "-fno-math-errno", "-shared", "-fPIC"
            subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
            whole = casadi.external("whole", library)
    (buffer, run), arguments = whole.buffer(), [points, np.array(inputs[data.numel() :])]

    def call() -> np.ndarray:
        for number, argument in enumerate(arguments):
            buffer.set_arg(number, memoryview(argument))
        buffer.set_res(0, memoryview(out := np.empty(whole.nnz_out(0))))
        run()
        return out

    return call


def casadi_hessian(w: Workload, inputs: list[Any], is_compiled: bool) -> Contender:
    import casadi

    data, parameters, (value,) = _in_casadi(w)
    hessian, size = casadi.hessian(value, parameters)[0], len(w.scalars)
    half = casadi.vertcat(*(hessian[row, column] for row in range(size) for column in range(row, size)))
    call = _mapped(data, parameters, casadi.densify(half), inputs, True, is_compiled)
    return call, functools.partial(_symmetric, size=size)


def casadi_jacobian(w: Workload, inputs: list[Any], states: int, is_compiled: bool) -> Contender:
    """It takes the solve and the mode of differentiation that need the fewest instructions."""
    import casadi

    data, parameters, entries = _in_casadi(w)
    matrix, right = system_of(entries)
    solutions = casadi.solve(casadi.blockcat(matrix), casadi.vertcat(*right)), eliminated(matrix, right)
    jacobians = [
        casadi.cse(casadi.densify(casadi.jacobian(casadi.cse(solution), data[:states], {forbidden: False})))
        for solution in (solutions[0], casadi.vertcat(*solutions[1]))
        for forbidden in ("allow_forward", "allow_reverse")
    ]
    call = _mapped(data, parameters, min(jacobians, key=casadi.n_nodes), inputs, False, is_compiled)
    return call, lambda out: out.reshape(-1, states, len(right)).T


def _casadi_peers(peer: Callable[..., Contender]) -> dict[str, Callable[..., Contender]]:
    return {f"casadi_{name}": functools.partial(peer, is_compiled=name == "c") for name in ("vm", "c")}


HESSIAN_PEERS = {
    "cuda": {peer.__name__: peer for peer in (hessian_of_sum, sum_of_hessians, hessian_by_columns)},
    "cpu": _casadi_peers(casadi_hessian),
}
JACOBIAN_PEERS = {
    "cuda": {peer.__name__: peer for peer in (jacfwd_of_solve, jacfwd_unrolled, jacobian_by_columns)},
    "cpu": _casadi_peers(casadi_jacobian),
}
