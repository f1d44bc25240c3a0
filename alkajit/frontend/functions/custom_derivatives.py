"""Gives custom derivatives to functions whose computation has the wrong derivative at some points.

A `rule` and its `parameters` are as in `ir.program.DerivativeRule`, but the rule may return a complex value.
"""

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from alkajit.ir import Op, Term
from .complex_numbers import Complex, Number

_Value = TypeVar("_Value", Term, Complex)
_ToComplex = Callable[..., Complex]

# Each decorated function's partial derivatives, by its module and name. Closures that share a name are listed
# in the order in which their module makes them. So a node can refer to a lambda by plain data.
_PARTIALS: dict[tuple[str, str], list[Sequence[Callable[..., Any]]]] = defaultdict(list)


def set_derivative(
    value: Number, operands: Sequence[Term], rule: Callable[..., Number], *parameters: Any
) -> None:
    """Attach a custom derivative rule, with respect to real operands, to a real or complex value."""
    for name, part in [("im", value.im), ("re", value.re)] if isinstance(value, Complex) else [("re", value)]:
        # Arithmetic may strip a part's sign, so the rule goes on the node below it.
        is_negated = part.node.op is Op.NEG
        (-part if is_negated else part).with_derivative(
            operands, _of_part, name, is_negated, rule, parameters
        )


def set_holomorphic_derivative(
    value: Complex, operands: Sequence[Complex], rule: _ToComplex, *parameters: Any
) -> None:
    """Attach a custom derivative rule to a value that is holomorphic in its complex operands."""
    set_derivative(value, [part for z in operands for part in (z.re, z.im)], _by_part, rule, parameters)


def with_derivative(*partials: Callable[..., Term]) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """Decorate a real function of reals with its partial derivatives, each a function of all the operands."""
    return functools.partial(_decorate, set_derivative, partials)


def with_complex_derivative(*partials: _ToComplex) -> Callable[[_ToComplex], _ToComplex]:
    """Make a decorator that gives custom partial derivatives to a complex-valued function of reals."""
    return functools.partial(_decorate, set_derivative, partials)


def holomorphic(*partials: _ToComplex) -> Callable[[_ToComplex], _ToComplex]:
    """Decorate a holomorphic function with its complex partial derivatives."""
    return functools.partial(_decorate, set_holomorphic_derivative, partials)


def _decorate(
    attach: Callable[..., None], partials: Sequence[Callable[..., _Value]], function: Callable[..., _Value]
) -> Callable[..., _Value]:
    name = function.__module__, function.__qualname__
    number = len(_PARTIALS[name])
    _PARTIALS[name].append(partials)

    def decorated(*operands: Number) -> _Value:
        attach(value := function(*operands), operands, _from_table, name, number)
        return value

    return decorated


def _from_table(name: tuple[str, str], number: int, index: int, operands: Sequence[Number]) -> Any:
    importlib.import_module(name[0])  # a decoded program may be the first to need it
    return _PARTIALS[name][number][index](*operands)


def _of_part(
    name: str, is_negated: bool, rule: _ToComplex, parameters: Any, index: int, operands: Sequence[Term]
) -> Term:
    part: Term = getattr(Complex.of(rule(*parameters, index, operands)), name)
    return -part if is_negated else part


def _by_part(rule: _ToComplex, parameters: Any, index: int, parts: Sequence[Term]) -> Complex:
    """Differentiate a holomorphic f by a real or imaginary part: f' or I*f', by Cauchy-Riemann."""
    by_real = rule(*parameters, index // 2, list(map(Complex, parts[::2], parts[1::2])))
    return by_real.times_i if index % 2 else by_real
