"""Arrays in any layout, which kernels read and write in place. NumPy is the oracle, on exact values."""

import math
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import x, y
from tests.support.libraries import STAGED, each, function, module_of, put, read

EXTENTS = 1, 2, 3, 4, 5, 17, 33, 70, 129, 400
# Each expression, its values by NumPy, and the kind of its result.
JOBS = {
    "real": (2 * x - y, lambda a, b: 2 * a - b, "f"),
    "boolean": (x > y, np.greater, "b"),
    "complex": (x + sp.I * y, lambda a, b: a + 1j * b, "c"),
    "matrix": (
        sp.ImmutableMatrix([[x, y, 0], [x + y, 1, x * y]]),
        lambda a, b: np.array([[a, b, 0 * a], [a + b, 0 * a + 1, a * b]]),
        "f",
    ),
}


class Window(NamedTuple):
    """A view of part of a flat buffer, by reshaping, slicing and transposing."""

    start: int
    whole: tuple
    slices: tuple
    axes: tuple

    @classmethod
    def draw(cls, rng, shape, start=0):
        order = rng.permutation(len(shape)) if rng.random() < 0.6 else np.arange(len(shape))
        is_dense = rng.random() < 0.3
        steps = [1 if is_dense else int(rng.choice([1, 1, 1, -1, 2, 3, 4, -5])) for _ in shape]
        pads = [0 if is_dense else int(rng.integers(3)) for _ in shape]
        reaches = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        whole = tuple(map(sum, zip(reaches, pads, strict=True)))
        slices = tuple(
            slice(pad, None, step) if step > 0 else slice(reach - 1, None, step)
            for reach, pad, step in zip(reaches, pads, steps, strict=True)
        )
        return cls(start, whole, slices, tuple(map(int, np.argsort(order))))

    @property
    def end(self):
        return self.start + math.prod(self.whole)

    def of(self, buffer):
        return buffer[self.start : self.end].reshape(self.whole)[self.slices].transpose(self.axes)


def draw_shape(rng):
    while math.prod(shape := tuple(map(int, rng.choice(EXTENTS, rng.integers(1, 5))))) > 6000:
        pass
    return shape


@each("numpy", STAGED, "cupy")
@pytest.mark.parametrize("job", JOBS)
def test_random_layouts_and_overlaps_give_numpys_result(library, job, dtype, rounds):
    expr, oracle, kind = JOBS[job]
    f, rng = function((x, y), expr, library), np.random.default_rng([len(job), len(dtype)])
    out_dtype = {"f": dtype, "b": bool, "c": np.promote_types(dtype, "c8")}[kind]
    for _ in range(8 * rounds):
        shape = draw_shape(rng)
        first = Window.draw(rng, shape)
        second = Window.draw(rng, [n if rng.random() < 0.7 else 1 for n in shape], first.end)
        # The result lies in its own buffer, or over the arguments, or exactly on the first.
        overlap = rng.integers(3) if kind == "f" else 0
        out = Window.draw(rng, getattr(expr, "shape", ()) + shape, int(rng.integers(first.end)))
        out = first if overlap == 2 and job == "real" else out
        for _ in range(2):  # the second call takes the fast path
            source = rng.integers(1, 99, max(second.end, out.end)).astype(dtype)
            target = source if overlap else np.zeros(out.end, out_dtype)
            ours = put(library, source.copy())
            ours_target = ours if overlap else put(library, target.copy())
            expected = oracle(*np.broadcast_arrays(first.of(source), second.of(source)))
            np.testing.assert_array_equal(read(f(first.of(ours), second.of(ours))), expected)
            f(first.of(ours), second.of(ours), out=out.of(ours_target))
            out.of(target)[...] = expected
            np.testing.assert_array_equal(read(ours_target), target)


@each("numpy", "cupy")
@pytest.mark.parametrize("shape", [(200_003, 3), (3, 200_003), (771, 769), (67, 130, 65), (50_001, 2, 5)])
def test_large_grids_are_covered_once_in_any_order(library, shape, short_slices):
    """Threads and tiles split these, and in place a point that is computed twice would show."""
    f, xp = function((x, y), 2 * x - y, library), module_of(library)
    a, b = np.random.default_rng(0).integers(1, 99, (2, *shape)).astype(float)
    for order in "CF":
        state = xp.array(put(library, a), order=order)[..., 1:]
        f(state, put(library, b)[..., 1:], out=state)
        np.testing.assert_array_equal(read(state), (2 * a - b)[..., 1:])


@each("numpy", "cupy")
@pytest.mark.parametrize("entries", [4, 7, 35])
def test_records_are_stored_points_first(library, entries, dtype):
    f, xp = function((x, y), tuple(k * x + y for k in range(entries)), library), module_of(library)
    a, b, factors = np.arange(37, dtype=dtype)[:, None], np.arange(301, dtype=dtype), np.arange(entries)
    out = xp.zeros((37, 301, entries), dtype)
    f(put(library, a), put(library, b), out=out.transpose(2, 0, 1))
    expected = factors * a[..., None] + b[:, None]
    np.testing.assert_array_equal(read(out), expected)
    f(out[..., -1], out[..., 1], out=out.transpose(2, 0, 1))
    np.testing.assert_array_equal(read(out), factors * expected[..., -1:] + expected[..., 1:2])


@each("numpy", "cupy")
def test_a_sparse_matrix_is_cleared_in_any_layout(library):
    f, xp = function((x,), sp.ImmutableMatrix(x * sp.eye(18)), library), module_of(library)
    values = np.arange(1.0, 6)
    out = xp.ones((5, 18, 19))
    f(put(library, values), out=out[..., 1:].transpose(1, 2, 0))
    np.testing.assert_array_equal(read(out[..., 1:]), values[:, None, None] * np.eye(18))
    assert (read(out[..., 0]) == 1).all()


@pytest.mark.parametrize(
    "views",
    [
        lambda u, v: (u[1:-1, 1:-1], v[1:-1, 1:-1]),
        lambda u, v: (u.T, v.T),
        lambda u, v: (u[:, ::2], u[:, 1::2]),
        lambda u, v: (u[::-1, 1:], u[::-1, 1:]),
    ],
    ids=["interior", "fortran", "interleaved", "in place"],
)
def test_a_strided_out_needs_no_temporary(views):
    f = alkajit.lambdify([x], 2 * x, device="cpu")
    argument, out = views(*np.ones((2, 600, 600)))
    f(argument, out=out)
    tracemalloc.start()
    f(argument, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 10


def test_an_out_that_overlaps_itself_gets_one_whole_result_in_each_element():
    f, buffer = alkajit.lambdify([x], x + 1, device="cpu"), np.zeros(99)
    windows = np.lib.stride_tricks.as_strided(buffer, (50, 50), (8, 8))
    f(windows, out=windows)
    assert (buffer == 1).all()
