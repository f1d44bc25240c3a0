"""Calls on device arrays that bytecode takes. Whatever form it has learnt, any call is right."""

import sys

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import alkajit
from tests.support import skips_python, x, y, z
from tests.support.libraries import assert_holds, each, library_of, module_of, put, read

each_keyed = each("cupy", "torch-gpu", "alkajit")
GRID = np.random.default_rng(0).integers(1, 99, (4, 60)).astype(float)


def having_learnt(f, *values, **keywords):
    """A function with the same kernels, which has learnt this call and will learn no other."""
    other = type(f)(f._function)
    for _ in range(2):
        other(*values, **keywords)
    assert skips_python(other, *values, **keywords)
    other._calls_left = 10**6
    return other


@each_keyed
def test_each_learnt_form_tells_its_own_calls_from_all_others(library):
    taken = [
        lambda a, _: (a[0], a[1]),
        lambda a, _: (a[0, ::2], a[1, 1::2]),
        lambda a, _: (a[:2], a[2:]),
        lambda a, _: (a[:2], a[3]),
        lambda a, _: (a[0], a[1, :1]),
        lambda a, _: (a[0], 3.0),
        lambda _, single: (single[0], 3.0),
    ]
    others = [
        lambda a, _: (a[0, 1:8], a[1, :7]),
        lambda a, _: (a[0, :1], a[1, :1]),
        lambda a, _: (a[0, :0], a[1, :0]),
        lambda a, _: (a[0, :30], a[1, ::2]),
        lambda a, _: (a[:2, :7], a[2:, :7]),
        lambda a, _: (a[:3], a[3]),
        lambda a, _: (a[0], a[1, 0, ...]),
        lambda a, _: (a[0], 3),
        lambda a, _: (a[0], GRID[1]),
        lambda a, single: (single[0], a[1]),
        lambda _, single: (single[0], np.float64(3)),
    ]
    f, host = alkajit.lambdify([x, y], 2 * x - y), (GRID, GRID.astype(np.float32))
    placed = [put(library, array) for array in host]
    for learnt in taken:
        g = having_learnt(f, *learnt(*placed))
        for select in taken + others:
            (a, b), result = select(*host), g(*select(*placed))
            assert library_of(result) == library
            assert_holds(result, (2 * a - b).astype(read(f(*select(*placed), progress=False)).dtype))
        with pytest.raises(alkajit.ShapeError):
            g(placed[0][0], placed[0][1, :9])


@each_keyed
@pytest.mark.parametrize("expr", [x - y, sp.Array([sp.sin(x), x * y])], ids=["light", "matrix"])
def test_one_form_takes_any_length(library, expr):
    host = np.random.default_rng(0).random((2, 600_000))
    oracle, a = sp.lambdify([x, y], expr), put(library, host)
    f = having_learnt(alkajit.lambdify([x, y], expr), a[0, :9], a[1, :9])
    for n in (1, 2, 127, 129, 257, 1025, 50_001, 70_001, 140_001, 599_999):
        values, expected = (a[0, 1 : n + 1], a[1, :n]), np.array(oracle(host[0, 1 : n + 1], host[1, :n]))
        assert skips_python(f, *values)
        assert_allclose(read(f(*values)), expected, rtol=1e-15, strict=True)


@each_keyed
def test_out_is_written_as_if_the_inputs_had_been_read_first(library):
    a = put(library, GRID)
    f = having_learnt(alkajit.lambdify([x, y], [x + y, x - y]), a[0], a[1], out=[a[2], a[3]])
    cases = {
        "apart": (lambda a: (a[0, :9], a[1, :9], a[2, :9], a[3, 1:10]), True),
        "in place": (lambda a: (a[0], a[1], a[1], a[0]), True),
        "adjacent": (lambda a: (a[0, :9], a[0, 9:18], a[0, 18:27], a[0, 27:36]), True),
        "shifted": (lambda a: (a[0, :-1], a[1, 1:], a[0, 1:], a[1, :-1]), False),
        "strided": (lambda a: (a[0, :30], a[1, :30], a[2, ::2], a[3, :30]), False),
    }
    for name, (select, is_taken) in cases.items():
        a, expected = put(library, GRID), GRID.copy()
        first, second, *outs = select(expected)
        outs[0][...], outs[1][...] = first + second, first - second
        first, second, *outs = select(a)
        assert skips_python(f, first, second, out=outs) == is_taken, name
        assert_holds(a, expected)
    with pytest.raises(alkajit.ArgumentValueError, match="overlap"):
        f(a[0], a[1], out=[a[2], a[2]])
    with pytest.raises(alkajit.ShapeError):
        f(a[0], a[1], out=[a[2], a[3, 1:]])


@each_keyed
def test_rows_tables_and_hoisted_scalars(library):
    c, k = sp.IndexedBase("c"), sp.Symbol("k", integer=True)
    step = alkajit.lambdify([(x, y), z, c, k], [x + y / z * c[k], y - x])
    state, table = put(library, GRID[:2]), put(library, GRID[3])
    step = having_learnt(step, state, 2.0, table, 5, out=state)
    for n, scale, index, is_taken in [(60, 4.0, 5, True), (9, 0.5, 5, True), (9, 2.0**-200, 5, False)]:
        (a, b), state = GRID[:2, :n], put(library, GRID[:2, :n])
        assert skips_python(step, state, scale, table, index, out=state) == is_taken
        assert_allclose(read(state), [a + b / scale * GRID[3, index], b - a], rtol=1e-15)
    with pytest.raises(alkajit.TableIndexError):
        step(state, 2.0, table, 60, out=state)


@each_keyed
@pytest.mark.parametrize("size", [3, 1001, 300_001])  # the last needs several shared blocks
def test_many_results_lie_apart(library, size):
    a = put(library, values := np.resize(GRID[0], size))
    results = having_learnt(alkajit.lambdify(x, [*(x + n for n in range(70)), x > 50]), a)(a)
    for n, result in enumerate(results[:70]):
        assert_holds(result, values + n)
    assert_holds(results[70], values > 50)
    if library == "cupy" and size > 3:  # so that keeping one does not keep the others
        assert len({result.data.mem.ptr for result in results}) == len(results)


@each_keyed
def test_no_reference_is_leaked_or_lost(library):
    a, b, number = put(library, GRID[0]), put(library, GRID[1]), float("2.5")
    f = alkajit.lambdify([(x, y)], [x * y])
    learnt = having_learnt(f, [a, number]), having_learnt(f, [a, number], out=[b])
    before = list(map(sys.getrefcount, (a, b, number)))
    for _ in range(20):
        (result,) = learnt[0]([a, number])
        learnt[1]([a, number], out=[b]), learnt[1]([a, b], out=[b])
    assert (list(map(sys.getrefcount, (a, b, number))), sys.getrefcount(result)) == (before, 2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
def test_a_learnt_form_leaves_special_tensors_to_pytorch():
    torch, a = module_of("torch-gpu"), put("torch-gpu", GRID[0])
    f = alkajit.lambdify(x, 2 * x)
    real, in_complex = having_learnt(f, a), having_learnt(f, a * 1j)
    assert_holds(real(a._neg_view()), -2 * GRID[0])
    assert_holds(in_complex((a * 1j).conj()), -2j * GRID[0])
    assert real(a.clone().requires_grad_()).grad_fn is not None
    assert not real(a.cpu()).is_cuda
    parameter, forward_ad = torch.nn.Parameter(a), torch.autograd.forward_ad
    with torch.no_grad():
        without_gradient = having_learnt(f, parameter)
    assert without_gradient(parameter).grad_fn is not None
    with forward_ad.dual_level():
        assert_holds(forward_ad.unpack_dual(real(forward_ad.make_dual(a, a))).tangent, 2 * GRID[0])
    traced = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx(lambda v: real(v))(a)
    assert_holds(traced(a + 1), 2 * GRID[0] + 2)
    with pytest.raises(alkajit.ArgumentTypeError):
        real(a.to_sparse())
    writes = having_learnt(f, a, out=(out := torch.empty_like(a)))
    version = out._version
    assert writes(a, out=out)._version == version + 1


@pytest.mark.gpu
@pytest.mark.parametrize(("offset", "stride"), [(4, 480), (0, 484)])
def test_a_learnt_form_refuses_misaligned_rows(offset, stride):
    cupy, a = module_of("cupy"), put("cupy", GRID)
    f = having_learnt(alkajit.lambdify([(x, y)], x + y), a[:2])
    with pytest.raises(alkajit.ArgumentValueError, match="aligned"):
        f(cupy.ndarray((2, 60), float, a.data + offset, (stride, 8)))
