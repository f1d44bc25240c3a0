"""Runs reductions on each route to a target, and checks them against NumPy."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import alkajit
from tests.support import x, y, z
from tests.support.libraries import STAGED, Interface, each, read

REDUCTIONS = ("sum", "mean", "prod", "norm", "min", "max", "argmin", "argmax", "any", "all")
ROUNDED, ORDERED = REDUCTIONS[:4], REDUCTIONS[4:8]
each_route = each("numpy", "alkajit", STAGED)
each_name = pytest.mark.parametrize("name", REDUCTIONS)
compiled = functools.cache(alkajit.lambdify)

RARE = 1 + 2**-7  # one sample in twenty is above it
MIXED = x * y, x > RARE
# Each is a shape and an axis.
FEW = [((200_003,), 0), ((1001, 17), 1), ((4001, 33), 0)]


def sample(shape, dtype="float64", seed=0):
    """Close to 1 or -1, so that every point counts in a sum and no product leaves the range."""
    values = np.random.default_rng(seed).uniform(-0.02, 0.02, shape)
    return np.asarray(values + np.copysign(0.99, values), dtype)


def needles(shape, axis):
    """True at none, one or a few points of each row."""
    return np.random.default_rng(shape).random(shape, "float32") < min(0.5, 2 / shape[axis])


def mirrored(value):
    """On the GPU, with the same strides."""
    if not isinstance(value, np.ndarray):
        return value
    if value.flags.c_contiguous:
        return alkajit.to_device(value)
    owner = value
    while owner.base is not None:
        owner = owner.base
    memory = alkajit.to_device(owner.ravel("K"))
    start = memory.ptr + value.ctypes.data - owner.ctypes.data
    return Interface(memory, shape=value.shape, strides=value.strides, data=(start, False))


def device_of(library):
    return "cpu" if library == "numpy" else "cuda"


def apply(library, f, name, *values, axis=None):
    return getattr(f, name)(*(map(mirrored, values) if library == "alkajit" else values), axis=axis)


def reduce(library, expr, name, *values, axis=None):
    """The arguments are x, y and z, as far as there are values."""
    f = compiled((x, y, z)[: len(values)], expr, device=device_of(library))
    return apply(library, f, name, *values, axis=axis)


def rows_of(values, axis):
    """With each row along the last axis."""
    axes = range(values.ndim) if axis is None else sorted(int(a) % values.ndim for a in np.atleast_1d(axis))
    kept = [a for a in range(values.ndim) if a not in axes]
    length = math.prod(values.shape[a] for a in axes)
    return values.transpose(*kept, *axes).reshape(*(values.shape[a] for a in kept), length)


def reduced_by_numpy(name, values, axis=None):
    """Several axes are flattened in C order, which NumPy's argmin and argmax do not offer."""
    rows = rows_of(values, axis)
    with np.errstate(all="ignore"):
        return np.sqrt((abs(rows * 1.0) ** 2).sum(-1)) if name == "norm" else getattr(rows, name)(-1)


def assert_reduced(got, name, values, axis=None, precision="float64"):
    """`values` are those of one output at every point. `precision` matters for conditions alone."""
    got, rows = read(got), rows_of(np.asarray(values), axis)
    is_condition, length, where = (
        rows.dtype == bool,
        rows.shape[-1],
        f"{name} of {np.shape(values)}, {axis}",
    )
    if name not in ROUNDED or (is_condition and name in ("sum", "prod")):
        assert_array_equal(got, np.asarray(getattr(rows, name)(-1)), where, strict=True)
        return
    dtype = np.dtype(precision) if is_condition else rows.dtype
    wide = rows.astype(np.result_type(rows, "g" if rows.real.itemsize == 8 else "d"), order="C")
    with np.errstate(all="ignore"):
        if name == "prod":
            expected = wide.prod(-1)
            scale = abs(expected) * math.sqrt(length)
        elif name == "norm":
            dtype = np.finfo(dtype).dtype
            expected = scale = np.sqrt((wide * wide.conj()).real.sum(-1))
        else:
            divisor = length if name == "mean" else 1
            expected, scale = wide.sum(-1) / divisor, abs(rows).sum(-1, float) / divisor
        assert (got.shape, got.dtype) == (expected.shape, dtype), where
        is_close = np.isfinite(expected) & (abs(got - expected) <= 5 * np.finfo(dtype).eps * scale)
        assert_array_equal(np.where(is_close, 0, got), np.where(is_close, 0, expected).astype(dtype), where)


def check_mixed(library, name, a, b, axis, expr=MIXED):
    product, above = reduce(library, expr, name, a, b, axis=axis)
    values = np.asarray(a * b)
    assert_reduced(product, name, values, axis)
    assert_reduced(above, name, np.broadcast_to(a > RARE, values.shape), axis, values.dtype)
