"""Calls on host arrays that take several chunks, one for each kind of argument."""

import numpy as np
import sympy as sp

from tests.support import x, y, z

i, k, n = sp.symbols("i k n", integer=True)
T = sp.IndexedBase("T")
N = 2**20 + 3  # several chunks, of unequal lengths
A, B = np.random.default_rng(0).uniform(1, 2, (2, N))
INTEGERS = np.arange(N)

# The arguments, the expression, the values, and NumPy's result for them.
CASES = {
    "plain": ([x, y], sp.sin(x) * y, (A, B), lambda a, b: np.sin(a) * b),
    "scalar": ([x, y], x / y, (A, 3.0), np.divide),
    "grid": ([x, y], x / y, (A[:1031, None], B[:1033]), np.divide),
    "long rows": ([x, y], x / y, (A[:3, None], B), np.divide),
    "three axes": (
        [x, y, z],
        x * y + z,
        (A[:3, None, None], B[:701, None], A[:1500].reshape(3, 1, 500)),
        lambda a, b, c: a * b + c,
    ),
    "repeated": ([x, y], x / y, (np.broadcast_to(A[:1000], (999, 1000)), B[:999, None]), np.divide),
    "strided": ([x, y], x / y, (A[::-2], B[::2]), np.divide),
    "transposed": ([x, y], x / y, (A[: 10**6].reshape(1000, 1000).T, B[:1000]), np.divide),
    "converted": ([x, y, z], x * y + z, (INTEGERS.astype(">i4"), A > 1.5, B), lambda a, b, c: a * b + c),
    "unread": ([x, y], 2 * x, (A[:1000], B[:999, None]), lambda a, b: 2 * a + 0 * b),
    "group": ([[x, y]], x / y, (np.stack([A, B], axis=1).T,), lambda rows: rows[0] / rows[1]),
    "small table": ([T, i], T[i], (A[:7], INTEGERS % 7), np.take),
    "large table": ([T, i], T[i], (A[::-1], INTEGERS * 7 % N), np.take),
    "batched table": (
        [T, i],
        T[i] + T[0],
        (np.stack([A, B]), INTEGERS % 2),
        lambda t, j: t[j, INTEGERS] + t[0],
    ),
    "loop": ([T, x], sp.Sum(T[k] * x**k, (k, 0, 49)), (B[:50], A / 2), lambda t, a: np.polyval(t[::-1], a)),
    "uniform loop": (
        [T, n, x],
        x * sp.Sum(T[k], (k, 0, n - 1)),
        (B[:10_000], 10_000, A),
        lambda t, count, a: a * t.sum(),
    ),
    "matrix": ([x, y], sp.Matrix([[x, 1], [x * y, y]]), (A, B), lambda a, b: [[a, a / a], [a * b, b]]),
    "complex": ([x, y], x * sp.exp(sp.I * y), (A + 1j * B, B), lambda a, b: a * np.exp(1j * b)),
    "bool": ([x, y], x < y, (A, B), np.less),
}
