"""Jobs whose cost lies in how the data is reached: pairs, tables, stencils, records, and chains of calls.

Each builder takes CuPy or NumPy and a dtype, and returns two calls without arguments that give the same
array: alkajit's, and a peer as an expert would write it for that one job. With CuPy the peer is CUDA C.
With NumPy it is a loop from `access_numba.py`, and the job is smaller.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

import alkajit
from .peers import Call

Pair = tuple[Call, Call]


def lambdify_for(xp: Any, args: Any, exprs: Any, **options: Any) -> Any:
    """Compile for the target on which the library's arrays lie."""
    return alkajit.lambdify(args, exprs, device="cpu" if xp is np else "auto", **options)


def _numba(name: str, *args: Any) -> Call:
    from . import access_numba

    return functools.partial(getattr(access_numba, name), *args)


def _kernel(xp: Any, dtype: Any, source: str) -> Any:
    real = "float" if dtype == np.float32 else "double"
    return xp.RawKernel(f'typedef {real} T;\nextern "C" __global__ void k{source}', "k")


def uniform(xp: Any, dtype: Any, *shape: int) -> Any:
    return xp.asarray(np.random.default_rng(sum(shape)).uniform(0.1, 1, shape).astype(dtype))


def _all_pairs(xp: Any, dtype: Any, name: str, term: Callable[[Any], Any], c_term: str) -> Pair:
    n = 1 << (13 if xp is np else 16)
    targets, sources, weights = uniform(xp, dtype, 3, n), uniform(xp, dtype, 4, n)[:3], uniform(xp, dtype, n)
    p, q, w = sp.symbols("p:3", real=True), sp.symbols("q:3", real=True), sp.Symbol("w", real=True)
    f = lambdify_for(xp, [p, q, w], w * term(sum((a - b) ** 2 for a, b in zip(p, q, strict=True))))

    def product() -> Any:
        return f.sum(targets[:, :, None], sources[:, None, :], weights, axis=1)

    if xp is np:
        return product, _numba(name, targets, sources, weights)
    kernel = _kernel(
        xp,
        dtype,
        f"""(T* out, const T* p, const T* q, const T* w, int n) {{
        __shared__ T tile[128][4];
        int i = blockIdx.x * 128 + threadIdx.x;
        T x = p[i], y = p[n + i], z = p[2 * n + i], total = 0;
        for (int start = 0; start < n; start += 128) {{
            int j = start + threadIdx.x;
            T* row = tile[threadIdx.x];
            row[0] = q[j]; row[1] = q[n + j]; row[2] = q[2 * n + j]; row[3] = w[j];
            __syncthreads();
            T part = 0;
            #pragma unroll 8
            for (int m = 0; m < 128; m++) {{
                T dx = x - tile[m][0], dy = y - tile[m][1], dz = z - tile[m][2];
                T r2 = dx * dx + dy * dy + dz * dz;
                part += tile[m][3] * {c_term};
            }}
            total += part;
            __syncthreads();
        }}
        out[i] = total; }}""",
    )

    def peer() -> Any:
        out = xp.empty(n, dtype)
        kernel((n // 128,), (128,), (out, targets, sources, weights, np.int32(n)))
        return out

    return product, peer


def potential(xp: Any, dtype: Any) -> Pair:
    """The softened potential of 65,536 bodies at 65,536 places."""
    return _all_pairs(
        xp, dtype, "potential", lambda r2: 1 / sp.sqrt(r2 + sp.Rational(1, 100)), "rsqrt(r2 + (T)0.01)"
    )


def density(xp: Any, dtype: Any) -> Pair:
    """A Gaussian kernel density estimate of the same size."""
    return _all_pairs(xp, dtype, "density", lambda r2: sp.exp(-8 * r2), "exp(-8 * r2)")


def _table_sum(xp: Any, dtype: Any, name: str, term: Callable[..., Any], c_loop: str) -> Pair:
    n, terms = 1 << (19 if xp is np else 23), 100
    xs, table = uniform(xp, dtype, n), uniform(xp, dtype, terms)
    x, c, (k, m) = sp.Symbol("x", real=True), sp.IndexedBase("c"), sp.symbols("k m", integer=True)
    f = lambdify_for(xp, [x, c, m], sp.Sum(term(x, c, k), (k, 0, m - 1)))

    def product() -> Any:
        return f(xs, table, terms)

    if xp is np:
        return product, _numba(name, xs, table)
    kernel = _kernel(
        xp,
        dtype,
        f"""(T* out, const T* xs, const T* __restrict__ c, int m) {{
        int i = blockIdx.x * 256 + threadIdx.x; T x = xs[i], total = 0; {c_loop} out[i] = total; }}""",
    )

    def peer() -> Any:
        out = xp.empty(n, dtype)
        kernel((n // 256,), (256,), (out, xs, table, np.int32(terms)))
        return out

    return product, peer


def power_series(xp: Any, dtype: Any) -> Pair:
    """A polynomial whose 100 coefficients come as an array."""
    loop = "for (int k = m - 1; k >= 0; k--) total = total * x + c[k];"
    return _table_sum(xp, dtype, "power_series", lambda x, c, k: c[k] * x**k, loop)


def fourier_series(xp: Any, dtype: Any) -> Pair:
    """A cosine series whose 100 coefficients come as an array. The peer turns a unit vector."""
    loop = """T s1, c1, s = 0, co = 1; sincos(x, &s1, &c1);
        for (int k = 0; k < m; k++) {
            total += c[k] * co; T next = co * c1 - s * s1; s = s * c1 + co * s1; co = next; }"""
    return _table_sum(xp, dtype, "fourier_series", lambda x, c, k: c[k] * sp.cos(k * x), loop)


def stencil(xp: Any, dtype: Any) -> Pair:
    """One step of a reaction-diffusion equation on 384^3 cells, from seven shifted views, into a view."""
    n = 256 if xp is np else 384
    u, ours, theirs = uniform(xp, dtype, n, n, n), xp.zeros((n, n, n), dtype), xp.zeros((n, n, n), dtype)
    inner, low, high = slice(1, -1), slice(0, -2), slice(2, None)
    views = [u[inner, inner, inner]]
    views += [
        u[tuple(side if a == axis else inner for a in range(3))] for axis in range(3) for side in (low, high)
    ]
    c, *around = sp.symbols("u:7", real=True)
    f = lambdify_for(xp, [c, *around], c + (sum(around) - 6 * c + c * (1 - c)) / 10)

    def product() -> Any:
        f(*views, out=ours[inner, inner, inner])
        return ours

    if xp is np:
        return product, _numba("stencil", theirs, u)
    kernel = _kernel(
        xp,
        dtype,
        """(T* __restrict__ out, const T* __restrict__ u, int n) {
        int x = blockIdx.x * 128 + threadIdx.x, y = blockIdx.y * 2 + threadIdx.y + 1, z = blockIdx.z + 1;
        if (x < 1 || x >= n - 1) return;
        int i = (z * n + y) * n + x; T c = u[i];
        T sum = u[i - 1] + u[i + 1] + u[i - n] + u[i + n] + u[i - n * n] + u[i + n * n];
        out[i] = c + (sum - 6 * c + c * (1 - c)) * (T)0.1; }""",
    )

    def peer() -> Any:
        kernel((n // 128, (n - 2) // 2, n - 2), (128, 2), (theirs, u, np.int32(n)))
        return theirs

    return product, peer


def records(xp: Any, dtype: Any) -> Pair:
    """Unit vectors from an (n, 3) array of points, into an (n, 3) array."""
    n = 1 << (22 if xp is np else 24)
    points, ours, theirs = uniform(xp, dtype, n, 3), xp.empty((n, 3), dtype), xp.empty((n, 3), dtype)
    p = sp.symbols("p:3", real=True)
    f = lambdify_for(xp, [p], [a / sp.sqrt(sum(b**2 for b in p)) for a in p])

    def product() -> Any:
        f(points.T, out=ours.T)
        return ours

    if xp is np:
        return product, _numba("records", theirs, points)
    kernel = _kernel(
        xp,
        dtype,
        """(T* __restrict__ out, const T* __restrict__ p) {
        long long i = (blockIdx.x * 256LL + threadIdx.x) * 3; T x = p[i], y = p[i + 1], z = p[i + 2];
        T r = rsqrt(x * x + y * y + z * z); out[i] = x * r; out[i + 1] = y * r; out[i + 2] = z * r; }""",
    )

    def peer() -> Any:
        kernel((n // 256,), (256,), (theirs, points))
        return theirs

    return product, peer


def call_chain(xp: Any, dtype: Any) -> Pair:
    """Twenty leapfrog steps of a pendulum, as 40 captured calls. The peer keeps the state in registers."""
    n = 1 << (19 if xp is np else 23)
    start, ours, theirs = uniform(xp, dtype, 2, n), xp.empty((2, n), dtype), xp.empty((2, n), dtype)
    q, p, h = sp.symbols("q p h", real=True)
    kick, drift = lambdify_for(xp, [q, p, h], p - h * sp.sin(q)), lambdify_for(xp, [q, p, h], q + h * p)
    with alkajit.capture() as graph:
        angle, speed = start
        for _ in range(20):
            speed = kick(angle, speed, 0.01, out=ours[1])
            angle = drift(angle, speed, 0.01, out=ours[0])

    def product() -> Any:
        graph.launch()
        return ours

    if xp is np:
        return product, _numba("call_chain", theirs, start, dtype(0.01))
    kernel = _kernel(
        xp,
        dtype,
        """(T* out, const T* start, int n, T h) {
        int i = blockIdx.x * 256 + threadIdx.x; T q = start[i], p = start[n + i];
        for (int s = 0; s < 20; s++) { p -= h * sin(q); q += h * p; }
        out[i] = q; out[n + i] = p; }""",
    )

    def peer() -> Any:
        kernel((n // 256,), (256,), (theirs, start, np.int32(n), dtype(0.01)))
        return theirs

    return product, peer


ACCESS_WORKLOADS = {
    build.__name__: build
    for build in (potential, density, power_series, fourier_series, stencil, records, call_chain)
}
