"""Compiles SymPy expressions to GPU kernels, or to threaded SIMD code where there is no GPU.

The names in `__all__` are the public interface. The subpackages are private.
"""

from . import egraph
from ._capture import capture
from ._flat import CudaCompiledFn, compile_cuda
from ._graph import Graph, GraphNode
from ._graph_cache import GraphCache
from ._improve import improve
from ._lambdify import CompiledFunction, lambdify
from ._report import Report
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
from .runtime.cuda.array import DeviceArray, to_device
from .runtime.cuda.driver import device_count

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
