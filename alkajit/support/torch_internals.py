"""Every private or version-dependent name of PyTorch that alkajit uses. The caller passes `torch` in.

A name that a release lacks is replaced by a public and slower equivalent. Where there is none, the feature
that needs it raises an error that names the version.
"""

import functools
import importlib
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from alkajit.errors import UnsupportedError

DYNAMO_MODULE = "torch._dynamo"  # in `sys.modules` before `torch.compile` traces anything
FORWARD_LEVEL = "_current_level"  # the key in `forward_state` whose value is -1 outside forward mode
_TRACED_TYPES = {"fake_tensor": "FakeTensor", "functional_tensor": "FunctionalTensor"}


class TorchInternals:
    """PyTorch's private functions, each resolved once, so that hot paths call them without a wrapper."""

    def __init__(self, torch: Any) -> None:
        self._torch, cuda, find = torch, torch.cuda, self._find
        # `torch.compile`'s own code calls these three. Each public way adds a tenth to a call, or more.
        self.current_device: Callable[[], int] = find("_C._cuda_getDevice") or cuda.current_device
        self.current_stream: Callable[[int], int] = find("_C._cuda_getCurrentRawStream") or (
            lambda ordinal: cuda.current_stream(ordinal).cuda_stream
        )
        self.empty_on_current_device = find("_C._dynamo.guards._empty_strided_cuda") or (
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
        )
        # A stream's state is a tuple. Switching streams in the public way takes longer than a whole call.
        get_state, set_state = find("_C._cuda_getCurrentStream"), find("_C._cuda_setStream")
        self.stream_state: Callable[[Any], tuple[Any, ...]] = lambda stream: (stream,)
        self.current_stream_state: Callable[[int], Any] = lambda ordinal: (cuda.current_stream(ordinal),)
        self.set_stream = cuda.set_stream
        if get_state and set_state:
            self.stream_state = operator.attrgetter("stream_id", "device_index", "device_type")
            self.current_stream_state, self.set_stream = get_state, set_state
        # These three only let a caller skip slower work, so their fallbacks always say "perhaps".
        self.count_dispatch_modes = find("_C._len_torch_dispatch_stack") or (lambda: 1)
        self.may_be_in_torch_func = find("_C._are_functorch_transforms_active") or (lambda: True)
        state = vars(torch.autograd.forward_ad)
        self.forward_state = state if FORWARD_LEVEL in state else {FORWARD_LEVEL: 0}

        get_mode, proxy = find("_C._get_dispatch_mode"), find("_C._TorchDispatchModeKey.PROXY")
        self.make_fx_mode = functools.partial(get_mode, proxy) if get_mode and proxy else _make_fx_mode
        self.is_in_jit_trace = find("_C._is_tracing") or torch.jit.is_tracing
        self.is_func_wrapper = find("_C._functorch.is_functorch_wrapped_tensor") or (
            lambda tensor: torch.func.debug_unwrap(tensor, recurse=False) is not tensor
        )
        # This only words an error: reading such a tensor fails anyway.
        self.is_legacy_batched = find("_C._functorch.is_legacy_batchedtensor") or (lambda tensor: False)
        self.is_zero_tensor = find("Tensor._is_zerotensor") or self._lacks_memory
        self.set_forward_mode = find("autograd.forward_ad._set_fwd_grad_enabled") or (
            lambda is_enabled: self.refuse("forward-mode differentiation")
        )
        self.norms = find("_foreach_norm") or (  # it takes one launch for all the tensors
            lambda tensors, order: [torch.linalg.vector_norm(tensor, order) for tensor in tensors]
        )
        self.no_cuda_graph_tags = [tag] if (tag := find("Tag.cudagraph_unsafe")) else []

        self.increment_versions: Callable[[list[Any]], None] = self._increment_each_version
        with suppress(TypeError, RuntimeError):  # before PyTorch 2.5, it took one tensor
            (increment := find("_C._increment_version"))([])
            self.increment_versions = increment

    def traced_types(self) -> frozenset[type]:
        """The classes of the valueless tensors that `torch.compile` traces. Empty if one is missing."""
        with suppress(ImportError, AttributeError):
            return frozenset(
                getattr(importlib.import_module(f"torch._subclasses.{module}"), name)
                for module, name in _TRACED_TYPES.items()
            )
        return frozenset()

    def graph_tangents(self) -> dict[Any, Any]:
        """The inputs that hold the outputs' cotangents, while `torch.compile` traces both passes of a graph.

        It maps their FX nodes to their tensors. In any other trace it is empty.
        """
        with suppress(AttributeError):
            tracer = self.make_fx_mode().tracer
            inputs = tracer.graph.find_nodes(op="placeholder")
            if nodes := [node for node in inputs if node.name.startswith("tangents_")]:
                tensors = {slot.proxy.node: tensor for tensor, slot in tracer.tensor_tracker.items()}
                return {node: tensors[node] for node in nodes if node in tensors}
        return {}

    def graph_node(self, tensor: Any) -> Any:
        """The FX node that computes a tensor in the graph that `torch.compile` is tracing, or None."""
        with suppress(AttributeError, KeyError):
            return self.make_fx_mode().tracer.tensor_tracker[tensor.from_functional()].proxy.node

    @staticmethod
    def may_be_zero_filled(cotangent: Any) -> bool:
        """Whether autograd may have made this tensor to stand for the cotangent of an unused output."""
        # It zeroes such a tensor in place, which counts as a write. Its formulas' results have had none.
        return bool(cotangent.is_inference() or getattr(cotangent, "_version", 1))

    @staticmethod
    def wrap_dispatch(overload: Any, wrapper: Callable[..., Any]) -> None:
        """Send the calls of a new operator of ours to `wrapper(dispatch, *args)`, if this release allows it.

        It changes the operator's hash, so it must come before any registration.
        """
        with suppress(AttributeError):
            overload._op = functools.partial(wrapper, overload._op)

    @contextmanager
    def private_pool(self, ordinal: int) -> Iterator[object]:
        """Allocate from a new pool, as PyTorch's CUDA graphs do. It lasts as long as the yielded object."""
        cuda = self._torch.cuda
        names = "_cuda_beginAllocateCurrentStreamToPool", "_cuda_endAllocateToPool", "_cuda_releasePool"
        begin, end, release = (self._find(f"_C.{name}") for name in names)
        if not (begin and end and release):  # second best, since a `MemPool` frees memory as it is dropped
            with cuda.use_mem_pool(public := cuda.MemPool(), ordinal):
                yield public
            return
        pool, owner = (ordinal, cuda.graph_pool_handle()), _PoolOwner()
        begin(*pool)
        weakref.finalize(owner, release, *pool).atexit = False
        try:
            yield owner
        finally:
            end(*pool)

    def refuse(self, feature: str) -> NoReturn:
        raise UnsupportedError(
            f"PyTorch {self._torch.__version__} lacks a private name that alkajit needs for {feature}",
            "Upgrade alkajit, or install another version of PyTorch.",
        )

    def _find(self, path: str) -> Any:
        with suppress(AttributeError):
            return operator.attrgetter(path)(self._torch)

    def _increment_each_version(self, tensors: list[Any]) -> None:
        for tensor in tensors:
            if not tensor.is_inference():
                self._torch.autograd.graph.increment_version(tensor)

    def _lacks_memory(self, tensor: Any) -> bool:
        with suppress(RuntimeError):  # a transform's wrapper has no address
            return type(tensor) is self._torch.Tensor and tensor.numel() > 0 and not tensor.data_ptr()
        return False


class _PoolOwner:
    """A handle whose finaliser releases a memory pool."""


def _make_fx_mode() -> Any:
    """The mode through which `make_fx` is recording operations, or None."""
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return module and module.get_proxy_mode()


internals_of = functools.cache(TorchInternals)
