"""Functions that state their derivatives, since those of their steps would be wrong at some points."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from alkajit.ir import Op, Term
from .complex_numbers import Complex, Number

_Value = TypeVar("_Value", Term, Complex)
_ToComplex = Callable[..., Complex]


def stated(value: Number, operands: Sequence[Term], slope: Callable[[int, Sequence[Term]], Number]) -> None:
    """`Term.with_derivative` for each part. Arithmetic may strip a part's sign, so its operand gets it."""

    def state(part: Term, pick: Callable[[Complex], Term]) -> None:
        if part.node.op is Op.NEG:
            (-part).with_derivative(operands, lambda at, terms: -pick(Complex.of(slope(at, terms))))
        else:
            part.with_derivative(operands, lambda at, terms: pick(Complex.of(slope(at, terms))))

    if isinstance(value, Complex):
        state(value.im, lambda z: z.im)
    state(value.re if isinstance(value, Complex) else value, lambda z: z.re)


def stated_holomorphic(
    value: Complex, operands: Sequence[Complex], slope: Callable[[int, Sequence[Complex]], Complex]
) -> None:
    """By an imaginary part, the derivative is I times that by the real part."""

    def by_part(at: int, parts: Sequence[Term]) -> Complex:
        by_real = slope(at // 2, list(map(Complex, parts[::2], parts[1::2])))
        return by_real.times_i if at % 2 else by_real

    stated(value, [part for z in operands for part in (z.re, z.im)], by_part)


def with_derivative(*slopes: Callable[..., Term]) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """For a function of reals. Each operand's slope is a function of them all."""
    return _stating(stated, slopes)


def with_complex_slopes(*slopes: _ToComplex) -> Callable[[_ToComplex], _ToComplex]:
    """For a complex function of reals."""
    return _stating(stated, slopes)


def holomorphic(*slopes: _ToComplex) -> Callable[[_ToComplex], _ToComplex]:
    return _stating(stated_holomorphic, slopes)


def _stating(
    state: Callable[..., None], slopes: Sequence[Callable[..., _Value]]
) -> Callable[[Callable[..., _Value]], Callable[..., _Value]]:
    def slope(at: int, operands: Sequence[Number]) -> _Value:
        return slopes[at](*operands)

    def decorated(function: Callable[..., _Value]) -> Callable[..., _Value]:
        def stating(*operands: Number) -> _Value:
            state(value := function(*operands), operands, slope)
            return value

        return stating

    return decorated
