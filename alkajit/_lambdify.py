"""`lambdify`, and the function that it returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from . import _options, _stored
from ._docstring import PerInstance, docstring, snapshot
from ._outs import Outs
from ._parameters import Parameters
from .frontend.definitions import CustomFunctions
from .frontend.from_sympy import Formula
from .runtime import progress
from .runtime.evaluator import Evaluator
from .runtime.values import read_integer

_CALL_OPTIONS = frozenset({"out", "stream", "progress"})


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
        if keywords:
            return self._call_with_keywords(values, keywords)
        flat = (
            values if len(values) == self._parameters.plain_count else self._parameters.bind(values, keywords)
        )
        point = self._evaluator.point
        return self._arrange((point and point(*flat)) or self._evaluator.run(flat))

    def _call_with_keywords(self, values: Sequence[Any], keywords: dict[str, Any]) -> Any:
        options = keywords
        if len(values) != self._parameters.plain_count or not _CALL_OPTIONS.issuperset(keywords):
            names = _CALL_OPTIONS.intersection(keywords)
            options = {
                name: keywords.pop(name) for name in names if not self._parameters.awaits(name, len(values))
            }
            values = self._parameters.bind(values, keywords)
        if "progress" not in options:
            return self._run(values, options.get("out"), options.get("stream"))
        with progress.reporting(options["progress"]):
            return self._run(values, options.get("out"), options.get("stream"))

    def _run(self, values: Sequence[Any], out: Any, stream: Any) -> Any:
        if out is None:
            return self._arrange(self._evaluator.run(values, stream=stream))
        self._evaluator.run(values, self._outs.arrays(out), self._outs.names, stream)
        return out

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
        math: "strict" computes the expression as written. "safe" and "fast" also rewrite it.
        effort: 0, 1 or 2. All three run the same rewrites.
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
    for_reals = formula.lower(is_complex=is_complex)
    evaluator = Evaluator(
        lambda complex_arguments: formula.lower(complex_arguments) if complex_arguments else for_reals,
        formula.arguments.names,
        place,
        real_dtype,
        math,
    )
    options = {"device": device, "dtype": dtype, "math": math, "effort": effort}
    return CompiledFunction(evaluator, Parameters(formula.arguments), formula, options, expr, limit)
