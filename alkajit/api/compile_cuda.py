"""`compile_cuda`: one kernel with a fixed signature, for use here or from other code."""

import functools
import pickle
from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from alkajit.arrays import Imported, adapter_of, read_array
from alkajit.arrays.adapter import Array
from alkajit.arrays.protocols import PROTOCOLS
from alkajit.codegen.gpu import kernels
from alkajit.codegen.ptx import libdevice, nvptx
from alkajit.dispatch.call import check_out, read_out
from alkajit.dispatch.on_device import new_results
from alkajit.egraph.speed import Speed
from alkajit.errors import ArgumentTypeError, ArgumentValueError, DriverError, ShapeError, UnsupportedError
from alkajit.frontend.formula import Formula
from alkajit.ir.routine import Element, Result
from alkajit.optimize import OptimizeOptions
from alkajit.runtime.cache import cached, get_or_create
from alkajit.runtime.cache.parts import compile_parts
from alkajit.runtime.cache.programs import HashedProgram, optimized
from alkajit.runtime.cuda import copies
from alkajit.runtime.cuda.device import Gpu, open_gpu
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.memory.ordering import ordered
from alkajit.runtime.cuda.memory.view import GpuView, new_views
from alkajit.runtime.cuda.module import LaunchStep, Module, load_compiled
from alkajit.runtime.layout import ShapeDtype, is_contiguous
from alkajit.runtime.options import MATH_MODES, read_choice, read_dtype
from alkajit.runtime.values import read_integer
from alkajit.support.compile_status import compile_status
from . import pickling
from .display.html import folded_ptx, function_html
from .options import read_arch

_REAL_ONLY = "The flat kernel is real. Use re() and im() of a complex value, or use lambdify."


class CudaCompiledFn:
    """A self-contained PTX kernel on flat columns, as `compile_cuda` returns it."""

    def __init__(
        self,
        hashed: HashedProgram,
        names: Sequence[str],
        leading_shape: tuple[int, ...],
        capability: int,
        dtype: np.dtype[Any],
        formula: Formula,
        math: str,
    ) -> None:
        self._formula = formula
        self._math = math
        self._names = names
        self._n_outputs = len(hashed.program.outputs)
        self._leading_shape = leading_shape
        self._capability = capability
        self._dtype = dtype
        self._key = "flat", hashed.digest, dtype, capability, libdevice.version()

        @compile_status("generating code for the GPU")
        def build() -> tuple[nvptx.Compiled, bytes]:
            code = nvptx.compile_ptx(
                kernels.flat_kernel(hashed.program, dtype, capability), capability, run=compile_parts
            )
            return code, pickle.dumps(code)

        self._code = cached(self._key, build, pickle.loads)
        self._modules: dict[Gpu, Module] = {}

    @property
    def ptx(self) -> str:
        """Self-contained PTX with one entry, `alkajit_eval(out, in, n)`."""
        return self._code.ptx

    @property
    def n_inputs(self) -> int:
        return len(self._names)

    @property
    def n_outputs(self) -> int:
        return self._n_outputs

    def call_batch(self, columns: Any, out: Any = None) -> Any:
        """Evaluate on the first GPU, as `call_batch_on` does."""
        return self.call_batch_on(0, columns, out)

    def call_batch_on(self, ordinal: int, columns: Any, out: Any = None) -> Any:
        """Evaluate on a list of one-dimensional arrays, or on one array of shape (n_inputs, n).

        The result has shape (n,) for one expression, (rows, columns, n) for a matrix and (n_outputs, n)
        for a list. It is `out` if that is given, an array like the first column on a GPU, or a NumPy array.
        """
        parts, count = self._read_columns(columns)
        wanted = None if out is None else self._read_out(out, count)
        gpu = open_gpu(ordinal)
        gpu.refuse_in_capture("the flat kernel")
        resident = [part for part in (*parts, wanted) if part and isinstance(part.array, GpuView)]
        for part in resident:
            self._check_resident(part, gpu)
        packed = self._pack(gpu, [part.array for part in parts], count)
        spec = ShapeDtype(wanted.shape if wanted else (*self._leading_shape, count), self._dtype)

        def fill(result: Any = None) -> Any:
            result = result or new_views(gpu, [spec], LEGACY)[0]
            with ordered(gpu, LEGACY, [packed.memory], [result.memory]):
                self._launch(gpu, packed.ptr, result.ptr, count)
            return result

        if not wanted:
            if not resident:
                return copies.download(fill())
            first: Any = resident[0]
            owner_stream = first.array.memory.owner_stream
            return new_results(first.adapter, [spec], gpu, owner_stream, lambda views: fill(*views))[0]
        if not isinstance(array := wanted.array, GpuView):
            array[...] = copies.download(fill())
        elif is_contiguous(array) and (array.ptr == packed.ptr or not array.may_overlap(packed)):
            fill(array)
        else:
            copies.copy(array, fill(), LEGACY)
        wanted.adapter.note_write(out, array)
        return out

    def call_device_ptrs(self, ordinal: int, in_ptr: int, out_ptr: int, n: int) -> None:
        """Read in[v * n + i] and write out[j * n + i], both on this GPU, and wait for the result."""
        in_ptr, out_ptr, n = map(read_integer, ("in_ptr", "out_ptr", "n"), (in_ptr, out_ptr, n))
        if n < 0:
            raise ArgumentValueError(f"n is {n}", "Pass the number of points.")
        gpu = open_gpu(ordinal)
        gpu.refuse_in_capture("the flat kernel")
        # A kernel that faults would end CUDA for the whole process.
        for name, address, rows in (("in_ptr", in_ptr, self.n_inputs), ("out_ptr", out_ptr, self.n_outputs)):
            nbytes = rows * n * self._dtype.itemsize
            ends = address, address + nbytes - 1
            if nbytes and (address % self._dtype.itemsize or not all(map(gpu.can_reach, ends))):
                raise ArgumentValueError(
                    f"{name} ({address:#x}) is not {rows} x {n} {self._dtype} values on GPU {ordinal}",
                    "Pass the address of aligned device memory of that size, such as DeviceArray.ptr.",
                )
        self._launch(gpu, in_ptr if self.n_inputs else 0, out_ptr, n)
        gpu.wait(LEGACY)

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"arch": f"sm_{self._capability}", "dtype": self._dtype.name, "math": self._math}
        return pickling.reduced("compile_cuda", self._formula, options)

    def __repr__(self) -> str:
        return f"<alkajit.CudaCompiledFn({', '.join(self._names)}) for sm_{self._capability}, {self._dtype}>"

    def _repr_html_(self) -> str:
        facts = {"Device": f"sm_{self._capability}", "Options": f"dtype {self._dtype}, math {self._math}"}
        return function_html(f"kernel({', '.join(self._names)})", self._formula, facts) + folded_ptx(self.ptx)

    def _read_columns(self, columns: Any) -> tuple[list[Imported], int]:
        """Check the input columns, a list or one 2-D array. Return the arrays and the number of points."""

        def read(name: str, value: Any) -> Imported:
            array = read_array(name, value)
            if array.dtype.kind == "c":
                raise UnsupportedError(f"{name} is complex", _REAL_ONLY)
            return Imported(adapter_of(value) or PROTOCOLS, array, value)

        remedy = f"Pass one one-dimensional array for each of ({', '.join(self._names)}), all of one length."
        if not isinstance(columns, list | tuple):
            block = read("columns", columns)
            if len(block.shape) != 2 or block.shape[0] != self.n_inputs:
                raise ShapeError(f"columns has shape {block.shape}, not ({self.n_inputs}, n)", remedy)
            return [block], block.shape[1]
        if len(columns) != self.n_inputs:
            raise ArgumentTypeError(
                f"the kernel takes {self.n_inputs} column(s), but got {len(columns)}", remedy
            )
        if not columns:
            raise ShapeError(
                "without columns, the number of points is unknown", "Pass an array of shape (0, n)."
            )
        parts = [read(name, column) for name, column in zip(self._names, columns, strict=True)]
        count = prod(parts[0].shape)
        for name, part in zip(self._names, parts, strict=True):
            if part.shape != (count,):
                raise ShapeError(f"the column {name} has shape {part.shape}, not ({count},)", remedy)
        return parts, count

    def _read_out(self, out: Any, count: int) -> Imported:
        shape = (*self._leading_shape, count)
        found = read_out("out", out)
        is_flat = found.shape == (self.n_outputs, count)
        check_out("out", found.array, ShapeDtype(found.shape if is_flat else shape, self._dtype))
        return found

    def _check_resident(self, part: Imported, gpu: Gpu) -> None:
        assert isinstance(part.array, GpuView)
        described = f"an array of shape {part.shape} on GPU {part.array.memory.gpu.ordinal}"
        if part.array.memory.gpu is not gpu:
            raise ArgumentValueError(
                f"{described} is not on GPU {gpu.ordinal}",
                "Put all arrays on one GPU, and name it in call_batch_on.",
            )
        if part.array.dtype != self._dtype:
            raise ArgumentTypeError(
                f"{described} is not {self._dtype}", "Convert it, or compile for its dtype."
            )

    def _pack(self, gpu: Gpu, parts: list[Array], count: int) -> GpuView:
        if len(parts) == 1 and isinstance(parts[0], GpuView) and is_contiguous(parts[0]):
            return parts[0]
        (packed,) = new_views(gpu, [ShapeDtype((self.n_inputs, count), self._dtype)], LEGACY)
        for row, part in enumerate(parts):
            destination = packed.select(row) if len(part.shape) == 1 else packed
            if isinstance(part, GpuView):
                copies.copy(destination, part, LEGACY)
            else:
                copies.write(destination, part)
        return packed

    def _launch(self, gpu: Gpu, in_ptr: int, out_ptr: int, count: int) -> None:
        if gpu.info.capability < self._capability:
            raise DriverError(
                f"the kernel is for sm_{self._capability}, but GPU {gpu.ordinal} is sm_{gpu.info.capability}",
                "Compile it again without arch=.",
            )
        load = functools.partial(load_compiled, gpu, self._key, lambda: self._code, kernels.FLAT_ENTRY)
        module = get_or_create(self._modules, gpu, load)
        if count and self.n_outputs:
            LaunchStep.of_integers(module, [out_ptr, in_ptr, count], count).launch(LEGACY)


def compile_cuda(
    expr: Any,
    inputs: Any,
    *,
    arch: str | None = None,
    dtype: DTypeLike = "float64",
    math: Literal["strict", "safe", "fast"] = "safe",
) -> CudaCompiledFn:
    """Compile SymPy expressions to one self-contained PTX kernel. This needs no GPU.

    Args:
        expr: As for `lambdify`. Each entry is one real output; a condition gives 1 or 0.
        inputs: The symbols, in the order of the kernel's columns.
        arch: Such as "sm_90". By default that of the oldest GPU here, or "sm_75" where there is none.
        dtype: "float64" or "float32", for the inputs, the arithmetic and the outputs.
        math: As for `lambdify`.
    """
    return kernel_of(Formula(inputs, expr), arch=arch, dtype=dtype, math=math)


def kernel_of(formula: Formula, *, arch: str | None, dtype: DTypeLike, math: str) -> CudaCompiledFn:
    real_dtype, is_complex = read_dtype(dtype)
    routine, names = formula.lower(math=math), formula.arguments.names
    if is_complex or any(result.element is Element.COMPLEX for result in routine.results):
        raise UnsupportedError(f"the {'dtype' if is_complex else 'result'} is complex", _REAL_ONLY)
    if routine.tables:
        raise UnsupportedError(
            f"{names[min(routine.tables)]} is a table or a matrix, and the flat kernel takes only columns",
            "List its entries as the inputs, or use lambdify.",
        )
    options = OptimizeOptions(read_choice("math", math, MATH_MODES), real_dtype)
    hashed = optimized(HashedProgram(routine.program), options, Speed(), routine)
    alone = formula.arrange(routine.results)
    leading_shape = alone.shape if isinstance(alone, Result) else (len(hashed.program.outputs),)
    return CudaCompiledFn(hashed, names, leading_shape, read_arch(arch), real_dtype, formula, options.math)
