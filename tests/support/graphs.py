"""Functions, values and checks for tests of captured calls. The values are integers, so sums are exact."""

import gc

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import x, y
from tests.support.libraries import assert_holds, each, function, library_of, put, read

each_gpu_library = each("alkajit", "cupy", "torch-gpu")

A, B, C = np.random.default_rng(0).integers(1, 99, (3, 60)).astype(float)
LONG = np.random.default_rng(1).integers(1, 99, 10**6).astype(float)  # a reduction of it needs scratch memory
TABLE, K, N = sp.IndexedBase("table"), *sp.symbols("k n", integer=True)
f = function((x, y), 2 * x - y)
add = function((x, y), x + y)
less_a_sum = function((x, TABLE, N), x - sp.Sum(TABLE[K], (K, 0, N - 1)))


def puts(library, *arrays):
    return [put(library, array) for array in arrays]


def write(array, values):
    array[...] = put(library_of(array), values)


def record(call, *values, **options):
    with alkajit.capture() as graph:
        result = call(*values, **options)
    return graph, result


def churn(library, *shapes):
    """Arrays of NaN, which take whatever memory of these sizes is free. The caller keeps them."""
    gc.collect()
    return [put(library, np.full(shape, np.nan)) for shape in shapes for _ in range(6)]


def assert_untouched(noise):
    assert all(np.isnan(read(array)).all() for array in noise)


def assert_capture_works(library, stream=None):
    a = put(library, A)
    assert_holds(f(a, 1.0, stream=stream), 2 * A - 1)
    with alkajit.capture(stream) as graph:
        result = f(a, 2.0)
    graph.launch()
    assert_holds(result, 2 * A - 2)


def assert_ends_the_capture(offend, library, error=None, stream=None):
    """The error comes from `offend(graph)` itself, nothing has run, and the graph is of no use."""
    a, graphs = put(library, A), []

    def block():
        with alkajit.capture(stream) as graph:
            graphs.append(graph)
            f(a, 1.0, out=a)
            offend(graph)
            pytest.fail("the call raised nothing")

    with pytest.raises(error or alkajit.CaptureError):
        block()
    assert_holds(a, A)
    for use in (graphs[0].launch, graphs[0].clone, lambda: graphs[0].update(0, a, 1.0)):
        with pytest.raises(alkajit.CaptureError):
            use()
    assert_capture_works(library, stream)
