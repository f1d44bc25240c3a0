"""The threaded copies that fill and empty pinned buffers. They need no GPU."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from alkajit.runtime.cpu.packer import Packer, touch_pages


@st.composite
def views(draw):
    """Each takes an array of its shape and dtype to a view of it."""
    shape = draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7))
    index = draw(basic_indices(shape, allow_ellipsis=False))
    index = (*(index if isinstance(index, tuple) else (index,)), ...)
    transposed = draw(st.booleans())
    dtype = draw(st.sampled_from(["u1", "f4", "c16"]))
    return shape, dtype, lambda array: array[index].T if transposed else array[index]


def check_both_ways(cases, alignment):
    rng = np.random.default_rng(0)
    wholes = [np.array(rng.integers(1, 99, shape), dtype) for shape, dtype, _ in cases]
    arrays = [view(whole) for whole, (*_, view) in zip(wholes, cases, strict=True)]
    packer = Packer(arrays, alignment)
    buffer = np.zeros(packer.nbytes + 1, np.uint8)
    packer.copy(buffer.ctypes.data, [array.ctypes.data for array in arrays], inward=True)
    expected = b"".join(array.tobytes() + bytes(-array.nbytes % alignment) for array in arrays)
    assert buffer.tobytes() == expected + b"\0"

    blanks = [np.zeros_like(whole) for whole in wholes]
    addresses = [view(blank).ctypes.data for blank, (*_, view) in zip(blanks, cases, strict=True)]
    packer.copy(buffer.ctypes.data, addresses, inward=False)
    for blank, array, (*_, view) in zip(blanks, arrays, cases, strict=True):
        assert np.array_equal(view(blank), array)
        assert np.count_nonzero(blank) == array.size


@settings(max_examples=150)
@given(st.lists(views(), max_size=4), st.sampled_from([1, 256]))
def test_any_layouts_go_in_and_out(cases, alignment):
    check_both_ways(cases, alignment)


def test_copies_that_are_shared_among_threads():
    picks = (lambda a: a, lambda a: a.T, lambda a: a[::-1, 3:], lambda a: a[:, ::3])
    check_both_ways([((301, 1001), "f8", pick) for pick in picks], 256)


def test_touching_pages_stays_inside_the_array():
    block = np.ones(2**25 + 5000, np.uint8)
    touch_pages(block[100:-100])
    assert np.array_equal(np.flatnonzero(block == 0), 100 + 4096 * np.arange(2**13 + 1))
