"""`lambdify`, and the function that it returns."""

import functools
from collections.abc import Callable, Sequence
from sys import modules as _modules
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from alkajit.codegen.reducers import REDUCERS
from alkajit.dispatch import dry_run
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.dispatch.small_call import SmallCall
from alkajit.dispatch.small_host_call import SmallHostCall
from alkajit.errors import AlkajitError
from alkajit.frontend.formula import Formula
from alkajit.frontend.reading.custom_functions import CustomFunctions
from alkajit.frontend.reading.modules import BEYOND_KERNELS, first_library, sympy_lambdify
from alkajit.frontend.reading.outputs import Arrange
from alkajit.frontend.transforms import DerivativeMatrix, Gradient, Transform, not_scalar
from alkajit.integrations.autograd.tokens import token_for
from alkajit.integrations.registry import call_wrapped
from alkajit.planning.binding.native import Repeated
from alkajit.planning.tiers import compiling_at_once
from alkajit.runtime.bytecode.assembler import Unusual
from alkajit.runtime.bytecode.vectorcall import with_vectorcall
from alkajit.runtime.cuda.capture_state import recorder, recorders
from alkajit.runtime.options import Options
from alkajit.runtime.reduction_axes import Reduction, read_axes
from alkajit.runtime.values import read_integer
from alkajit.support import fenv, lazy, locks, progress
from alkajit.support.torch_internals import DYNAMO_MODULE
from .display.docstring import PerInstance, docstring, snapshot
from .display.summary import LONGEST_LIST, clipped, returned
from .options import complex_dtype, read_arch, read_reduction, refuse_without_kernel
from .outs import Outs
from .parameters import Parameters

if TYPE_CHECKING:
    from alkajit.dispatch import small_gpu_call
    from alkajit.frontend import jacobians
    from . import explain as reports
    from . import pickling, scipy_callable
    from .display import html
else:
    small_gpu_call = lazy.module("alkajit.dispatch.small_gpu_call")
    jacobians = lazy.module("alkajit.frontend.jacobians")
    reports = lazy.module(".explain", __package__)
    pickling = lazy.module(".pickling", __package__)
    scipy_callable = lazy.module(".scipy_callable", __package__)
    html = lazy.module(".display.html", __package__)

_CALL_OPTIONS = frozenset({"out", "stream", "progress"})
_REDUCTION_OPTIONS = _CALL_OPTIONS | {"axis"}
_COMPILE_OPTIONS = _REDUCTION_OPTIONS | {"reduction"}
_OVER_ALL_AXES = {name: Reduction(name, None) for name in REDUCERS}


def _reduction(name: str, result: str) -> Callable[..., Any]:
    def method(self: "CompiledFunction", /, *values: Any, **keywords: Any) -> Any:
        if DYNAMO_MODULE in _modules and _modules["torch"].compiler.is_dynamo_compiling():
            return self._in_torch_compile(name, values, keywords)
        if not keywords and not recorders and len(values) == self._plain_count:
            function = self._totals.get(name) or self._totals.setdefault(name, self._reducing(name, None))
            results = function.dispatcher.fast_paths.call(values, None, None)
            return self._arrange(results or function.slow_path(values))
        flat, options, function = self._bound(name, values, keywords)
        return self._call(flat, options, function)

    method.__name__, method.__qualname__ = name, f"CompiledFunction.{name}"
    method.__doc__ = (
        f"{name}(*values, axis=None, out=None, stream=None, progress=None)\n\n"
        f"{result}, for each output, over these batch axes or all of them. The values are never stored."
    )
    return method


@with_vectorcall
class CompiledFunction(Repeated):
    __doc__ = PerInstance(
        lambda self: docstring(
            str(self._parameters), self._returned, self._expr, self._function.formula, self._docstring_limit
        ),
        "What `lambdify` returns. Call it with one value per argument.",
    )
    __signature__ = PerInstance(lambda self: self._parameters.signature())

    def __init__(self, function: FlatFunction, expr: Any = None, docstring_limit: int | None = None) -> None:
        self.__name__ = "compiled"  # tools that take a function label it by this
        self._function = function
        self._fast_paths = function.dispatcher.fast_paths
        self._parameters = Parameters(function.formula.arguments)
        self._plain_count = self._parameters.plain_count
        self._arrange: Arrange = function.formula.arrange
        if function.transforms:  # Dynamo cannot trace an `itemgetter`
            self._arrange = list if isinstance(function.transforms[-1], Gradient) else lambda one: one[0]
        self._expr = expr
        self._docstring_limit = docstring_limit
        self._totals: dict[str, FlatFunction] = {}  # the reductions over all axes, by name
        self._token = token_for(self)

    def __call__(self, /, *values: Any, **keywords: Any) -> Any:
        if DYNAMO_MODULE in _modules and _modules["torch"].compiler.is_dynamo_compiling():
            return self._in_torch_compile(None, values, keywords)
        self._calls_left -= 1
        if self._calls_left <= 0:
            return self._call_and_learn(values, keywords)
        if keywords or recorders:
            flat, options = self._parameters.split(values, keywords, _CALL_OPTIONS)
            return self._call(flat, options, self._function)
        flat = values if len(values) == self._plain_count else self._parameters.bind(values, keywords)
        return self._arrange(self._fast_paths.call(flat, None, None) or self._function.slow_path(flat))

    sum = _reduction("sum", "The sum")
    mean = _reduction("mean", "The mean")
    prod = _reduction("prod", "The product")
    norm = _reduction("norm", "The Euclidean norm")
    min = _reduction("min", "The least value")
    max = _reduction("max", "The greatest value")
    argmin = _reduction("argmin", "The index of the first least value")
    argmax = _reduction("argmax", "The index of the first greatest value")
    any = _reduction("any", "Whether any value is true")
    all = _reduction("all", "Whether every value is true")

    def compile(self, /, *values: Any, **keywords: Any) -> Self:
        """compile(*values, reduction=None, axis=None, out=None)

        Build the native kernels for a call with such values, wait for them, and return this function.
        Nothing is run or written. Without this, a function starts in an interpreter, which gives the same
        bits, and is compiled in the background. `reduction` names a method such as "sum".
        """
        flat, options = self._parameters.split(values, keywords.copy(), _COMPILE_OPTIONS)
        name, axis, out = read_reduction(options), options.get("axis"), options.get("out")
        function = self._function if name is None else self._reducing(name, axis)
        outs, names = (None, ()) if out is None else (self._outs.arrays(out), self._outs.names)
        with dry_run.compiling_only():
            function.slow_path(flat, outs, names, options.get("stream"))
        if name is None:
            with compiling_at_once():
                self._learn(values, keywords)
        return self

    def value_and_grad(self, wrt: Any) -> "CompiledFunction":
        """A function of the same arguments that returns [value, *derivatives], one for each item of `wrt`.

        An item is an argument, a fixed entry of one, or a group of those, whose derivatives make one array.
        The expression must be one number. A derivative that is not available is refused here.
        """
        formula = self._function.formula
        if self._function.transforms or type(self._arrange(range(len(formula.outputs)))) is not int:
            raise not_scalar()
        return self._transformed(formula.gradient(wrt))

    def jacobian(self, wrt: Any, *, sparse: bool = False) -> "CompiledFunction":
        """A function of the same arguments that returns the Jacobian, of shape (outputs, variables, *batch).

        `wrt` is as for `value_and_grad`. The outputs and the variables are flattened in C order. With
        `sparse=True` the shape is (nonzeros, *batch), and the function's `rows` and `columns` locate them.
        """
        return self._derivative_matrix(1, wrt, sparse)

    def hessian(self, wrt: Any, *, sparse: bool = False) -> "CompiledFunction":
        """A function of the same arguments that returns the Hessian, of shape (variables, variables, *batch).

        The expression must be one number. `wrt` and `sparse` are as for `jacobian`.
        """
        return self._derivative_matrix(2, wrt, sparse)

    @property
    def rows(self) -> NDArray[np.intp]:
        """The row of each entry that a sparse Jacobian or Hessian returns."""
        return self._pattern[0].copy()

    @property
    def columns(self) -> NDArray[np.intp]:
        """The column of each entry that a sparse Jacobian or Hessian returns."""
        return self._pattern[1].copy()

    def low_level_callable(self) -> Any:
        """A `scipy.LowLevelCallable`, which `quad`, `dblquad`, `tplquad` and `nquad` call without Python.

        The first arguments are the variables of integration, and `args=` gives a number for each of the rest,
        with groups written out. The function must give one real number. It runs on the CPU, in float64.
        """
        return scipy_callable.low_level_callable(self._function, str(self._parameters))

    def explain(self, /, *values: Any, **keywords: Any) -> "reports.Report":
        """explain(*values, arch=None)

        A report on the GPU kernel that a call with such values would run. It needs no GPU, and runs nothing.
        `arch`, such as "sm_90", is by default that of the oldest GPU here, or "sm_75" where there is none.
        """
        flat, options = self._parameters.split(values, keywords, frozenset({"arch"}))
        capability = read_arch(options.get("arch"))
        return reports.Report(self._function.dispatcher, flat, capability)

    def _derivative_matrix(self, order: int, wrt: Any, sparse: bool) -> "CompiledFunction":
        read = self._function.formula.gradient(wrt).by_entries()
        return self._transformed(jacobians.Jacobian(order, read.variables, read.extents, bool(sparse)))

    def _transformed(self, transform: Transform) -> "CompiledFunction":
        flat = self._function
        earlier = [step.by_entries() if isinstance(step, Gradient) else step for step in flat.transforms]
        function = FlatFunction.of(flat.formula, flat.options, call_wrapped, (*earlier, transform))
        return CompiledFunction(function, self._expr, self._docstring_limit)

    @functools.cached_property
    def _pattern(self) -> tuple[NDArray[np.intp], ...]:
        last = self._function.transforms[-1] if self._function.transforms else None
        if not isinstance(last, DerivativeMatrix) or last.pattern is None:
            raise AttributeError("only a jacobian or a hessian with sparse=True has rows and columns")
        return tuple(np.array(last.pattern, np.intp).reshape(-1, 2).T)

    def _bound(
        self, reduction: str | None, values: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any], FlatFunction]:
        if reduction is None:
            return *self._parameters.split(values, keywords, _CALL_OPTIONS), self._function
        flat, options = self._parameters.split(values, keywords, _REDUCTION_OPTIONS)
        return flat, options, self._reducing(reduction, options.get("axis"))

    def _reducing(self, name: str, axis: Any) -> FlatFunction:
        return self._function.reducing(
            _OVER_ALL_AXES[name] if axis is None else Reduction(name, read_axes(axis))
        )

    def _in_torch_compile(
        self, reduction: str | None, values: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        from alkajit.integrations.autograd.torch_dynamo import call

        return call(self, reduction, values, keywords)

    def _call(self, values: Sequence[Any], options: dict[str, Any], function: FlatFunction) -> Any:
        if "progress" in options:
            with progress.reporting(options.pop("progress")):
                return self._call(values, options, function)
        out, stream = options.get("out"), options.get("stream")
        outs = None if out is None else self._outs.arrays(out)
        results: list[Any] | None
        if recorders and (block := recorder()):
            results = block.call(function.dispatcher, (self._parameters, self._outs), values, outs, stream)
        elif (results := function.dispatcher.fast_paths.call(values, outs, stream)) is None:
            results = function.slow_path(values, outs, () if out is None else self._outs.names, stream)
        return self._arrange(results) if out is None else out

    def _call_and_learn(self, values: Sequence[Any], keywords: dict[str, Any]) -> Any:
        flat, options = self._parameters.split(values, keywords.copy(), _CALL_OPTIONS)
        result = self._call(flat, options, self._function)
        self._learn(values, keywords)
        return result

    def _learn(self, values: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Let later calls like this valid one skip Python, if it is small."""

        def read_as(kind: type[SmallCall]) -> SmallCall:
            form = kind(self._function.dispatcher, len(values), list(keywords))
            given = *values, *keywords.values()
            parameters, options = self._parameters.locate(len(values), list(keywords), _COMPILE_OPTIONS)
            if recorders or options.keys() - {"out", "stream"}:
                raise Unusual
            try:
                for parameter, place in parameters:
                    form.read(parameter, place, given[place])
                if "out" in options:
                    form.read_out(self._outs.containers, options["out"], given[options["out"]])
                if "stream" in options:
                    form.read_stream(options["stream"])
                form.plan(self._outs.names if "out" in options else ())
            except AlkajitError:  # the call has written to its own values, or another library took it
                raise Unusual from None
            return form

        def read() -> SmallCall:
            try:
                return read_as(SmallHostCall)
            except Unusual:
                if not self._function.dispatcher.fast_paths.is_compiled_on_gpu():
                    raise
            return read_as(small_gpu_call.SmallGpuCall)

        with fenv.kept():
            self._add_form(read, lambda form: form.complete(self._arrange), recorders)

    @functools.cached_property
    def _outs(self) -> Outs:
        routine = self._function.dispatcher.specialization(frozenset()).routine
        return Outs(self._arrange(range(len(routine.results))))

    def __copy__(self) -> "CompiledFunction":
        return self  # as for a Python function, so that objects that hold one can be copied

    def __deepcopy__(self, memo: object) -> "CompiledFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        flat, labels = self._function, {"name": self.__name__, "doc": self.__doc__}
        return pickling.reduced("lambdify", flat.formula, flat.options._asdict(), *flat.transforms, **labels)

    def __repr__(self) -> str:
        arrow = f" -> {self._returned}" if self._returned else ""
        return f"<alkajit.CompiledFunction({clipped(str(self._parameters), LONGEST_LIST)}){arrow}>"

    def _repr_html_(self) -> str:
        options, formula = self._function.options, self._function.formula
        dtype = options.dtype or "by the arrays"
        facts = {
            "Returns": self._returned,
            "Device": options.device,
            "Options": f"dtype {dtype}, math {options.math}, effort {options.effort}",
        }
        return html.function_html(f"{self.__name__}({self._parameters})", formula, facts)

    @property
    def _returned(self) -> str:
        return returned(self._function.names, self._function.transforms)


def lambdify(
    args: Any,
    expr: Any,
    modules: Any = None,
    printer: Any = None,
    use_imps: bool = True,
    dummify: bool = False,
    cse: bool | Callable[[Any], Any] = False,
    docstring_limit: int | None = 1000,
    *,
    device: str = "auto",
    dtype: DTypeLike | None = None,
    math: Literal["strict", "safe", "fast"] = "safe",
    effort: int = 1,
) -> CompiledFunction | Any:
    """Turn SymPy expressions into a function of numbers and arrays, as `sympy.lambdify` does.

    Whatever is wrong with `args` or `expr` is raised here. The first calls are interpreted. A kernel
    is compiled for each combination of dtypes, scalars and layouts, once that repays itself.

    Args:
        args: Symbols, q(t) and its derivatives, Indexed, IndexedBase, MatrixSymbol, and groups of them.
        expr: An expression, a condition, a matrix or an array, or lists, tuples and dicts of them.
        modules: If the first library is "mpmath" or "sympy", the result is `sympy.lambdify`'s own function.
            "cmath" and `numpy.emath` turn complex arithmetic on, and others are ignored. A dict defines
            functions, each by a SymPy `Lambda`.
        printer: One for mpmath, intervals or SymPy counts as that library. Any other is ignored, unless it
            redefines a function in the expression, which is refused.
        use_imps: Whether to use the `Lambda` of an `implemented_function`.
        dummify: Ignored: any name will do.
        cse: A callable that returns assignments and reduced expressions. Equal parts are always shared.
        docstring_limit: The most nodes that the docstring's expression may have.
        device: "auto" runs device arrays where they are, and host arrays where that is faster. "cpu",
            "cuda" and "cuda:N" force a device.
        dtype: The precision: by default float32 only if every array is, else float64. A complex dtype gives
            sqrt(-1) a value.
        math: "strict" computes the expression as written. "safe" also rewrites it, and "fast" also
            uses a GPU's approximate instructions and assumes finite values.
        effort: 0 applies only the fixed rewrite rules. 1 adds identities among related functions, such as
            tan(x) beside sin(x). 2 adds a search of an e-graph, which takes some seconds, on the GPU where
            there is one.
    """
    limit = None if docstring_limit is None else read_integer("docstring_limit", docstring_limit)
    library = first_library(modules, printer)
    if library in BEYOND_KERNELS:
        refuse_without_kernel(library, device, dtype, math, effort)
        shared = {"modules": modules, "printer": printer, "use_imps": use_imps, "dummify": dummify}
        with locks.SYMPY:  # SymPy evaluates constants to order the terms that it prints
            return sympy_lambdify(args, expr, cse, docstring_limit=limit, **shared)
    if library == "cmath":
        dtype = complex_dtype(dtype)
    formula = Formula(args, expr, CustomFunctions(modules, printer, use_imps), cse)
    function = FlatFunction.of(formula, Options.read(device, dtype, math, effort), call_wrapped)
    return CompiledFunction(function, snapshot(expr), limit)
