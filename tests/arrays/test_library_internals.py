"""What happens when a release of PyTorch or JAX lacks a private or experimental name."""

import contextlib
import gc
import importlib
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import alkajit
from alkajit.support.torch_internals import DYNAMO_MODULE, FORWARD_LEVEL, TorchInternals
from tests.support import ROOT, run_python

# PyTorch's own modules warn as they load.
pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{kind}Warning:torch") for kind in ("Deprecation", "Future")
]

# They have a public equivalent.
REPLACEABLE = """
    _C._cuda_getDevice _C._cuda_getCurrentRawStream _C._dynamo.guards._empty_strided_cuda
    _C._len_torch_dispatch_stack _C._are_functorch_transforms_active autograd.forward_ad._current_level
    _C._get_dispatch_mode _C._is_tracing _C._functorch.is_functorch_wrapped_tensor
    _C._functorch.is_legacy_batchedtensor _foreach_norm""".split()  # noqa: SIM905


@contextlib.contextmanager
def without(torch, *paths):
    """Delete the names for a moment only, since PyTorch's own public functions need them."""
    with pytest.MonkeyPatch.context() as patch:
        for path in paths:
            patch.delattr(f"torch.{path}", raising="_cuda_" not in path)  # a CPU build lacks those
        patch.setattr(torch.Tensor, "_is_zerotensor", None)  # it is inherited from a class of C's
        yield


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax_internals():
    pytest.importorskip("jax")
    return importlib.import_module("alkajit.arrays.jax_internals")


def test_private_names_are_used_in_one_file_for_each_library():
    pattern = re.compile(r"\b(torch|forward_ad|jax|cupy|dask|da|pd|xr|np)\._[a-zA-Z]|jax\.(exp|ext|interp)")
    files = {path.name for path in ROOT.glob("alkajit/**/*.py") if pattern.search(path.read_text("utf-8"))}
    assert files == {"torch_internals.py", "jax_internals.py"}


@pytest.mark.slow
def test_this_pytorch_needs_no_fallback(torch):
    with without(torch, *REPLACEABLE, "autograd.forward_ad._set_fwd_grad_enabled"):
        pass  # deleting a name that is missing would raise
    assert TorchInternals(torch).traced_types()
    torch.compile(lambda: None, backend="eager")
    assert DYNAMO_MODULE in sys.modules


def test_gradients_and_tracing_work_by_pytorchs_public_names(torch):
    code = """if True:
        import alkajit, os, pytest, sympy as sp, torch
        from torch.fx.experimental.proxy_tensor import make_fx
        from tests.arrays.test_library_internals import REPLACEABLE, without
        from alkajit.support.torch_internals import internals_of
        with without(torch, *REPLACEABLE):
            internals_of(torch)
        os.environ["PYTORCH_JIT"] = "0"  # or forward mode compiles its rules, slowly
        x = sp.Symbol("x")
        f, xs = alkajit.lambdify([x], x**3), torch.tensor([1.0, 2.0], dtype=torch.float64)
        assert torch.autograd.gradcheck(f, xs.clone().requires_grad_(), check_forward_ad=True)
        results = f(xs), torch.func.hessian(f.sum)(xs), make_fx(lambda v: f(v))(xs)(xs + 1)
        print(*(result.tolist() for result in results))
        with pytest.raises(alkajit.UnsupportedError, match="as constants"):
            torch.jit.trace(lambda v: f(v), xs)
        with pytest.raises(alkajit.ArgumentTypeError, match="cannot be read"):
            torch.autograd.functional.jacobian(f, xs, vectorize=True)"""
    result = run_python("-c", code)
    assert result.stdout == "[1.0, 8.0] [[6.0, 0.0], [0.0, 12.0]] [8.0, 27.0]\n", result.stderr
    assert result.returncode == 0, result.stderr


def test_the_fallbacks_tell_a_zero_tensor_and_never_rule_out_forward_mode(torch):
    with without(torch, *REPLACEABLE):
        internals = TorchInternals(torch)
    tensors = torch._efficientzerotensor(2), torch.zeros(2), torch.zeros(0)
    assert list(map(internals.is_zero_tensor, tensors)) == [True, False, False]
    assert internals.forward_state[FORWARD_LEVEL] >= 0
    assert internals.norms([-torch.ones(2), torch.zeros(0)], 1) == [2, 0]


def test_the_fallbacks_for_the_gpu_call_the_public_functions():
    torch = mock.MagicMock(_C=SimpleNamespace(), Tag=SimpleNamespace())
    internals, cuda = TorchInternals(torch), torch.cuda
    assert internals.current_device() is cuda.current_device.return_value
    assert internals.current_stream(1) is cuda.current_stream.return_value.cuda_stream
    internals.empty_on_current_device((2,), (1,), float)
    torch.empty_strided.assert_called_once_with((2,), (1,), dtype=float, device="cuda")
    with internals.private_pool(1) as pool:
        cuda.use_mem_pool.assert_called_once_with(pool, 1)
    assert internals.no_cuda_graph_tags == []
    internals.set_stream(*internals.current_stream_state(1))
    internals.set_stream(*internals.stream_state("other"))
    assert cuda.set_stream.call_args_list == [mock.call(cuda.current_stream.return_value), mock.call("other")]


@pytest.mark.parametrize("missing", [[], ["_C._increment_version"]])
def test_a_write_increments_the_version_of_each_tensor_that_has_one(torch, missing):
    with without(torch, *missing):
        internals = TorchInternals(torch)
    with torch.inference_mode():
        unversioned = torch.ones(1)
    tensors = [torch.ones(1), unversioned, torch.ones(1)]
    internals.increment_versions(tensors)
    assert [tensor._version for tensor in tensors[::2]] == [1, 1]


def test_a_private_pool_is_released_with_its_owner():
    torch = mock.MagicMock()
    with TorchInternals(torch).private_pool(1) as owner:
        pool = 1, torch.cuda.graph_pool_handle.return_value
        torch._C._cuda_beginAllocateCurrentStreamToPool.assert_called_once_with(*pool)
    torch._C._cuda_endAllocateToPool.assert_called_once_with(*pool)
    torch._C._cuda_releasePool.assert_not_called()
    del owner
    gc.collect()
    torch._C._cuda_releasePool.assert_called_once_with(*pool)


def test_without_a_public_equivalent_the_error_names_pytorchs_version(torch, monkeypatch):
    with without(torch, "autograd.forward_ad._set_fwd_grad_enabled", "_subclasses.fake_tensor.FakeTensor"):
        internals = TorchInternals(torch)
        traced_types = internals.traced_types()
    version = re.escape(torch.__version__)
    with pytest.raises(alkajit.UnsupportedError, match=f"{version}.*forward-mode"):
        internals.set_forward_mode(True)
    monkeypatch.setattr("alkajit.integrations.autograd.torch_dynamo.TRACED", traced_types)
    compiled = torch.compile(alkajit.lambdify([], 1).sum, backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=f"{version}.*torch.compile"):  # Dynamo wraps the error
        compiled(torch.ones(2))


def test_a_name_of_jaxs_is_found_where_it_was_before(jax_internals, monkeypatch):
    monkeypatch.delattr("jax.enable_x64", raising=False)
    monkeypatch.setitem(vars(importlib.import_module("jax.experimental")), "enable_x64", older := object())
    assert jax_internals.enable_x64 is older
    monkeypatch.delattr("jax.lax.pcast", raising=False)
    monkeypatch.setitem(vars(sys.modules["jax.lax"]), "pvary", lambda *given: given)
    assert jax_internals.as_varying(1, ("i",)) == (1, ("i",))
    monkeypatch.setattr("jax.typeof", lambda array: SimpleNamespace(vma={"i"}))
    assert jax_internals.varying_axes(1) == {"i"}


@pytest.mark.parametrize(
    "path", ["jax.experimental.buffer_callback.buffer_callback", "jax.interpreters.ad.primitive_jvps"]
)
def test_the_error_for_a_missing_name_gives_jaxs_version(jax_internals, monkeypatch, path):
    monkeypatch.delattr(path)
    with pytest.raises(alkajit.UnsupportedError, match=f"JAX {sys.modules['jax'].__version__} lacks {path}"):
        getattr(jax_internals, path.rpartition(".")[2])
