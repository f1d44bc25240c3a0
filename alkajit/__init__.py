"""Compiles SymPy expressions to GPU kernels, or to threaded SIMD code where there is no GPU.

The names in `__all__` are the public interface. The subpackages are private. Functions and classes are
imported at their first use, so that this import loads neither the compiler nor LLVM.
"""

from typing import TYPE_CHECKING

from . import egraph
from .errors import (
    AlkajitError,
    ArgumentTypeError,
    ArgumentValueError,
    AxisError,
    CaptureError,
    CompileError,
    DriverError,
    ExportError,
    LaunchError,
    LibdeviceError,
    NoTargetError,
    OutOfMemoryError,
    ParseError,
    ShapeError,
    TableIndexError,
    UnboundSymbolError,
    UnsupportedError,
)
from .support import lazy

if TYPE_CHECKING:
    from .api.capture import capture
    from .api.compile_cuda import CudaCompiledFn, compile_cuda
    from .api.explain import Report
    from .api.graph import Graph, GraphNode
    from .api.graph_cache import GraphCache
    from .api.improve import improve
    from .api.lambdify import CompiledFunction, lambdify
    from .arrays.device_array import DeviceArray, to_device
    from .runtime.cuda.driver import device_count
else:
    __getattr__, __dir__ = lazy.attributes(
        __name__,
        {
            ".api.capture": ["capture"],
            ".api.compile_cuda": ["CudaCompiledFn", "compile_cuda"],
            ".api.graph": ["Graph", "GraphNode"],
            ".api.graph_cache": ["GraphCache"],
            ".api.improve": ["improve"],
            ".api.lambdify": ["CompiledFunction", "lambdify"],
            ".api.explain": ["Report"],
            ".arrays.device_array": ["DeviceArray", "to_device"],
            ".runtime.cuda.driver": ["device_count"],
        },
    )

__version__ = "0.1.0"

__all__ = [
    "AlkajitError",
    "ArgumentTypeError",
    "ArgumentValueError",
    "AxisError",
    "CaptureError",
    "CompileError",
    "CompiledFunction",
    "CudaCompiledFn",
    "DeviceArray",
    "DriverError",
    "ExportError",
    "Graph",
    "GraphCache",
    "GraphNode",
    "LaunchError",
    "LibdeviceError",
    "NoTargetError",
    "OutOfMemoryError",
    "ParseError",
    "Report",
    "ShapeError",
    "TableIndexError",
    "UnboundSymbolError",
    "UnsupportedError",
    "capture",
    "compile_cuda",
    "device_count",
    "egraph",
    "improve",
    "lambdify",
    "to_device",
]
