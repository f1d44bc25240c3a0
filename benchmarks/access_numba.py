"""The CPU peers of `access_workloads.py`: the algorithms of its CUDA C, as threaded Numba loops.

LLVM vectorises only innermost loops. So where each point has a loop of its own, a thread takes a block of
points, and the loop over those is the inner one. Constants are cast, since a plain number forces float64.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

BLOCK = 256  # it divides every size
threaded = numba.njit(parallel=True, error_model="numpy")
inlined = numba.njit(inline="always", error_model="numpy")


def _all_pairs(term: Any) -> Any:
    @threaded
    def loop(p, q, w):
        out = np.empty(p.shape[1], p.dtype)
        for block in numba.prange(out.size // BLOCK):
            at = slice(block * BLOCK, (block + 1) * BLOCK)
            x, y, z, total = p[0][at], p[1][at], p[2][at], np.zeros(BLOCK, p.dtype)
            for j in range(w.size):
                qx, qy, qz, weight = q[0, j], q[1, j], q[2, j], w[j]
                for i in range(x.size):
                    dx, dy, dz = x[i] - qx, y[i] - qy, z[i] - qz
                    total[i] += term(weight, dx * dx + dy * dy + dz * dz, p.dtype.type)
            out[at] = total
        return out

    return loop


potential = _all_pairs(inlined(lambda weight, r2, real: weight / np.sqrt(r2 + real(0.01))))
density = _all_pairs(inlined(lambda weight, r2, real: weight * np.exp(real(-8) * r2)))


@threaded
def power_series(xs, c):
    out = np.empty_like(xs)
    for block in numba.prange(xs.size // BLOCK):
        at = slice(block * BLOCK, (block + 1) * BLOCK)
        x, total = xs[at], np.zeros(BLOCK, xs.dtype)
        for coefficient in c[::-1]:
            for i in range(x.size):
                total[i] = total[i] * x[i] + coefficient
        out[at] = total
    return out


@threaded
def fourier_series(xs, c):
    out = np.empty_like(xs)
    for block in numba.prange(xs.size // BLOCK):
        at = slice(block * BLOCK, (block + 1) * BLOCK)
        s1, c1 = np.sin(xs[at]), np.cos(xs[at])
        s, co, total = np.zeros(BLOCK, xs.dtype), np.ones(BLOCK, xs.dtype), np.zeros(BLOCK, xs.dtype)
        for coefficient in c:
            for i in range(total.size):
                total[i] += coefficient * co[i]
                co[i], s[i] = co[i] * c1[i] - s[i] * s1[i], s[i] * c1[i] + co[i] * s1[i]
        out[at] = total
    return out


@threaded
def stencil(out, u):
    n, real = len(u), u.dtype.type
    for z in numba.prange(1, n - 1):
        for y in range(1, n - 1):
            row, to = u[z, y], out[z, y]
            south, north, below, above = u[z, y - 1], u[z, y + 1], u[z - 1, y], u[z + 1, y]
            for x in range(n - 2):  # from 0, so that LLVM drops the tests for negative indices
                c = row[x + 1]
                total = row[x] + row[x + 2] + south[x + 1] + north[x + 1] + below[x + 1] + above[x + 1]
                to[x + 1] = c + (total - real(6) * c + c * (real(1) - c)) * real(0.1)
    return out


@threaded
def records(out, p):
    flat, to = p.reshape(-1), out.reshape(-1)  # a constant stride vectorises
    for i in numba.prange(len(p)):
        x, y, z = flat[3 * i], flat[3 * i + 1], flat[3 * i + 2]
        r = p.dtype.type(1) / np.sqrt(x * x + y * y + z * z)
        to[3 * i], to[3 * i + 1], to[3 * i + 2] = x * r, y * r, z * r
    return out


@threaded
def call_chain(out, start, h):
    for block in numba.prange(start.shape[1] // BLOCK):
        at = slice(block * BLOCK, (block + 1) * BLOCK)
        q, p = start[0][at].copy(), start[1][at].copy()
        for _ in range(20):
            for i in range(q.size):
                p[i] -= h * np.sin(q[i])
                q[i] += h * p[i]
        out[0][at], out[1][at] = q, p
    return out
