"""`lambdify`, and the function that it returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from . import _options, _stored
from ._docstring import PerInstance, docstring, snapshot
from ._outs import Outs
from ._parameters import Parameters
from ._report import Report
from .egraph.speed import Speed
from .frontend.definitions import CustomFunctions
from .frontend.from_sympy import Formula
from .runtime import progress
from .runtime.activity import activity
from .runtime.cuda.captures import recorder, recorders
from .runtime.evaluator import Evaluator
from .runtime.lanes import Reduction, read_axes
from .runtime.values import read_integer

_CALL_OPTIONS = frozenset({"out", "stream", "progress"})
_REDUCTION_OPTIONS = _CALL_OPTIONS | {"axis"}


def _reduction(name: str, result: str) -> Callable[..., Any]:
    def method(self: "CompiledFunction", /, *values: Any, **keywords: Any) -> Any:
        flat, options = self._parameters.split(values, keywords, _REDUCTION_OPTIONS)
        return self._call(
            flat, options, self._evaluator.reducing(Reduction(name, read_axes(options.get("axis"))))
        )

    method.__name__, method.__qualname__ = name, f"CompiledFunction.{name}"
    method.__doc__ = (
        f"{name}(*values, axis=None, out=None, stream=None, progress=None)\n\n"
        f"{result}, for each output, over these batch axes or all of them. The values are never stored."
    )
    return method


class CompiledFunction:
    __doc__ = PerInstance(
        lambda self: docstring(str(self._parameters), self._expr, self._docstring_limit),
        "What `lambdify` returns. Call it with one value per argument.",
    )
    __signature__ = PerInstance(lambda self: self._parameters.signature())

    def __init__(
        self,
        evaluator: Evaluator,
        parameters: Parameters,
        formula: Formula,
        options: dict[str, Any],
        expr: Any,
        docstring_limit: int | None,
    ) -> None:
        self.__name__ = "compiled"  # tools that take a function label it by this
        self._evaluator = evaluator
        self._parameters = parameters
        self._arrange = formula.arrange
        self._formula = formula
        self._options = options
        self._expr = expr
        self._docstring_limit = docstring_limit

    def __call__(self, /, *values: Any, **keywords: Any) -> Any:
        if keywords or recorders:
            return self._call(*self._parameters.split(values, keywords, _CALL_OPTIONS), self._evaluator)
        flat = (
            values if len(values) == self._parameters.plain_count else self._parameters.bind(values, keywords)
        )
        point = self._evaluator.point
        return self._arrange((point and point(*flat)) or self._evaluator.run(flat))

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

    def explain(self, /, *values: Any, **keywords: Any) -> Report:
        """explain(*values, arch=None)

        A report on the GPU kernel that a call with such values would run. It needs no GPU, and runs nothing.
        `arch`, such as "sm_90", is by default that of the oldest GPU here, or "sm_75" where there is none.
        """
        flat, options = self._parameters.split(values, keywords, frozenset({"arch"}))
        capability = _options.read_arch(options.get("arch"))
        return Report(*self._evaluator.describe(flat), capability)

    def _call(self, values: Sequence[Any], options: dict[str, Any], evaluator: Evaluator) -> Any:
        if "progress" in options:
            with progress.reporting(options.pop("progress")):
                return self._call(values, options, evaluator)
        out, stream = options.get("out"), options.get("stream")
        outs = None if out is None else self._outs.arrays(out)
        if recorders and (recording := recorder()):
            results = recording.call(evaluator, (self._parameters, self._outs), values, outs, stream)
        else:
            results = evaluator.run(values, outs, () if out is None else self._outs.names, stream)
        return self._arrange(results) if out is None else out

    @functools.cached_property
    def _outs(self) -> Outs:
        return Outs(self._arrange(range(len(self._formula.outputs))))

    def __copy__(self) -> "CompiledFunction":
        return self  # as for a Python function, so that objects that hold one can be copied

    def __deepcopy__(self, memo: object) -> "CompiledFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored.reduced("lambdify", self._formula, self._options, name=self.__name__, doc=self.__doc__)

    def __repr__(self) -> str:
        return f"<alkajit.CompiledFunction({self._parameters})>"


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
) -> CompiledFunction:
    """Turn SymPy expressions into a function of numbers and arrays, as `sympy.lambdify` does.

    Whatever is wrong with `args` or `expr` is raised here. A kernel is compiled at the first call
    with each combination of dtypes, scalars and layouts.

    Args:
        args: Symbols, q(t) and its derivatives, Indexed, IndexedBase, MatrixSymbol, and groups of them.
        expr: An expression, a condition, a matrix or an array, or lists, tuples and dicts of them.
        modules: Numeric libraries are ignored. A dict defines functions, each by a SymPy `Lambda`.
        printer: Ignored, unless it redefines a function in the expression, which is refused.
        use_imps: Whether to use the `Lambda` of an `implemented_function`.
        dummify: Ignored: any name will do.
        cse: A callable that returns assignments and reduced expressions. Equal parts are always shared.
        docstring_limit: The most nodes that the docstring's expression may have.
        device: "auto" runs device arrays where they are, and host arrays where that is faster. "cpu",
            "cuda" and "cuda:N" force a device.
        dtype: The precision, by default float32 only if every array is. A complex one gives sqrt(-1) a value.
        math: "strict" computes the expression as written. "safe" also rewrites it, and "fast" also
            takes a GPU's approximations and assumes finite values.
        effort: 0 takes the directed rewrites alone. 1 adds a small e-graph search where it is likely to gain.
            2 adds a large one, of some seconds, on the GPU where there is one.
    """
    limit = None if docstring_limit is None else read_integer("docstring_limit", docstring_limit)
    formula = Formula(args, expr, CustomFunctions(modules, printer, use_imps), cse)
    return function_of(formula, snapshot(expr), limit, device=device, dtype=dtype, math=math, effort=effort)


def function_of(
    formula: Formula,
    expr: Any = None,
    limit: int | None = None,
    *,
    device: str,
    dtype: DTypeLike | None,
    math: str,
    effort: int,
) -> CompiledFunction:
    """`expr` and `limit` are for the docstring."""
    _options.read_choice("effort", effort, (0, 1, 2))
    _options.read_choice("math", math, _options.MATH_MODES)
    place = _options.read_device(device)
    real_dtype, is_complex = (None, False) if dtype is None else _options.read_dtype(dtype)
    with activity("reading the expression"):
        for_reals = formula.lower(is_complex=is_complex)
    evaluator = Evaluator(
        lambda complex_arguments: formula.lower(complex_arguments) if complex_arguments else for_reals,
        formula.arguments.names,
        place,
        real_dtype,
        math,
        Speed(int(effort), place),
    )
    options = {"device": device, "dtype": dtype, "math": math, "effort": effort}
    return CompiledFunction(evaluator, Parameters(formula.arguments), formula, options, expr, limit)
