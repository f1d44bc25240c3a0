"""Helpers for writing derivative rules, here and in the frontend."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from alkajit.errors import UnsupportedError
from alkajit.ir import Op, Term

Partial = Callable[..., Any]  # from the result and all the operands, to a term or a number
Rule = tuple[Partial | None, ...]  # by operand: None, or nothing at the end, for one that is always constant
_Number = TypeVar("_Number", bound=Any)


def refused(name: str, operand: str) -> Partial:
    """A partial derivative that raises `UnsupportedError` when it is needed."""

    def refuse(*_: object) -> NoReturn:
        raise UnsupportedError(
            f"the derivative of {name} by its {operand} is not available",
            "Differentiate only by symbols on which that operand does not depend.",
        )

    return refuse


def pi(beside: Term) -> Term:
    return beside.lift(-1).apply(Op.ACOS)


def series(x: _Number, coefficients: Sequence[Term | float]) -> _Number:
    """Evaluate a polynomial at a real or complex x. The constant term comes first."""
    total: _Number = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    total += coefficients[0]
    return total


def weighted(weight: Term, value: Term) -> Term:
    """weight * value, but 0 if weight is 0, even for an infinite value. Never differentiate by weight."""
    return weight.equals(0).choose(0, weight * value)


def is_zero(x: Term) -> Term:
    """Build x == 0 without EQ, which would stop the optimiser from rewriting anything that x depends on."""
    return ~x.lift(0).below(abs(x)) & x.apply(Op.IS_NUMBER)


def gaussian(x: Term) -> Term:
    """The derivative of erf."""
    return (-(x * x)).apply(Op.EXP) * (2 / pi(x).apply(Op.SQRT))
