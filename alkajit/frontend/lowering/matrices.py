"""Lowering rules for matrix expressions of fixed size, which are expanded entry by entry."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import sympy as sp
from sympy.codegen.matrix_nodes import MatrixSolve
from sympy.matrices import expressions as mx
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.fourier import DFT, IDFT
from sympy.matrices.expressions.matexpr import MatrixElement

from alkajit.errors import ShapeError, UnsupportedError
from alkajit.frontend.functions.complex_numbers import Complex
from alkajit.frontend.functions.values import (
    Matrix,
    Value,
    add,
    as_number,
    as_real,
    common_shape,
    entries_of,
    multiply,
    shape_of,
    shaped,
)
from alkajit.frontend.reading.outputs import as_output, checked_shape
from alkajit.frontend.reading.sympy_dag import described
from alkajit.special.integers import by_squaring
from alkajit.support.limits import OPERATIONS
from .context import Context, Place, Rule, Steps, each, on_operands
from .elimination import determinant, solve
from .implicit_solve import solve_with_implicit_derivative
from .inputs import declared_extents

_FIX_SIZE = "Substitute numbers for the symbols in its shape."
_EXPONENT_BITS = 64


def _as_matrix(value: Value, square: bool = False) -> Matrix:
    shape = shape_of(value)
    if not isinstance(value, np.ndarray) or len(shape) != 2 or (square and shape[0] != shape[1]):
        wanted = "square matrix" if square else "matrix"
        raise ShapeError(f"a value of shape {shape} stands where a {wanted} must", "Check the expression.")
    return value


def _matrices(exprs: Sequence[Any], place: Place, square: bool = False) -> Steps[list[Matrix]]:
    return [_as_matrix(value, square) for value in (yield from each(exprs, place))]


def _fixed_shape(expr: Any) -> tuple[int, ...]:
    extents = [extent for extent in declared_extents(expr) if extent is not None]
    if len(extents) < 2:
        name = expr.name if isinstance(expr, sp.MatrixSymbol) else f"a {type(expr).__name__}"
        raise UnsupportedError(
            f"{name} has shape {described(sp.Tuple(*expr.shape))}, which is not fixed", _FIX_SIZE
        )
    return checked_shape(tuple(extents))


def _scalar(context: Context, value: float) -> Complex:
    return Complex.of(context.constant(value))


def _diagonal(context: Context, entries: Any, shape: tuple[int, ...]) -> Matrix:
    matrix = np.full(shape, _scalar(context, 0), object)
    np.fill_diagonal(matrix, entries)
    return matrix


def _mapped(function: Callable[[Complex], Any], matrix: Matrix) -> Value:
    return shaped([function(entry) for entry in matrix.flat], matrix.shape)


def _explicit(context: Context, expr: Any, place: Place) -> Steps[Value]:
    entries, shape = as_output(expr)
    return shaped(list(map(as_number, (yield from each(entries, place)))), shape or ())


def _as_explicit(context: Context, expr: Any, place: Place) -> Steps[Value]:
    """Lower a special matrix, such as an identity, whose scalar entries SymPy lists quickly."""
    _fixed_shape(expr)
    return (yield from _explicit(context, expr.as_explicit(), place))


def _symbol(context: Context, expr: Any, place: Place) -> Steps[Value]:
    shape = _fixed_shape(expr)
    if MatrixElement not in context.inputs.types:  # otherwise its entries may be the arguments
        context.inputs.require(expr)
    entries = yield from each([expr[index] for index in np.ndindex(shape)], place)
    return shaped(list(map(as_number, entries)), shape)


def _function_matrix(context: Context, expr: Any, place: Place) -> Steps[Value]:
    shape, function, entries = _fixed_shape(expr), expr.lamda, []
    for indices in np.ndindex(shape):
        bindings = dict(zip(function.variables, map(context.constant, indices), strict=True))
        entries.append(as_number((yield function.expr, context.bind(place, bindings))))
    return shaped(entries, shape)


def _entrywise(combine: Callable[[Complex, Complex], Complex], what: str, *values: Value) -> Value:
    shape = common_shape(values, what)
    by_entry = zip(*map(entries_of, values), strict=True)
    return shaped([reduce(combine, operands) for operands in by_entry], shape)


matrix_sum = partial(_entrywise, operator.add, "the terms of a sum")
_is_nonzero = np.vectorize(lambda entry: not (entry.is_real and entry.re.is_constant(0)), [bool])


def _product(context: Context, left: Matrix, right: Matrix) -> Matrix:
    if left.shape[1] != right.shape[0]:
        raise ShapeError(f"a product has shapes {left.shape} and {right.shape}", "Check the expression.")
    columns, rows = (np.sum(_is_nonzero(side), axis) for axis, side in enumerate((left, right)))
    OPERATIONS.check(2 * int(columns @ rows) - len(left) * right.shape[1])
    return left @ right if left.shape[1] else np.full((len(left), right.shape[1]), _scalar(context, 0))


def matrix_product(context: Context, expr: Any, place: Place) -> Steps[Value]:
    """Lower a product from the right, where the vector usually is, solving rather than inverting."""
    scalars, result = [], None
    for factor in map(context.structure.resolved, reversed(expr.args)):
        if result is not None and isinstance(factor, mx.Inverse):
            result = _solved(context, (yield factor.arg, place), result)
        elif isinstance(value := (yield factor, place), np.ndarray):
            result = _as_matrix(value) if result is None else _product(context, _as_matrix(value), result)
        else:
            scalars.append(as_number(value))
    scale = multiply(scalars[::-1] or [context.constant(1)])
    return scale if result is None else _mapped(lambda entry: entry * scale, result)


def _solved(context: Context, value: Value, right_sides: Matrix | None = None) -> Matrix:
    matrix, one = _as_matrix(value, square=True), _scalar(context, 1)
    if right_sides is not None and len(right_sides) != len(matrix):
        raise ShapeError(
            f"a system has shapes {matrix.shape} and {right_sides.shape}", "Give both as many rows."
        )
    solver = solve_with_implicit_derivative if context.is_for_jacobian else solve
    return solver(matrix, _diagonal(context, one, matrix.shape) if right_sides is None else right_sides)


def _solve(context: Context, expr: Any, place: Place) -> Steps[Value]:
    return _solved(context, *(yield from _matrices(expr.args, place)))


def _power(context: Context, expr: Any, place: Place) -> Steps[Value]:
    (matrix,) = yield from _matrices([expr.base], place, square=True)
    exponent = as_real((yield expr.exp, place)).constant
    if exponent is None or not exponent.is_integer:
        raise UnsupportedError(
            "a matrix power needs a fixed whole exponent",
            "Substitute one, or call .doit() on an explicit matrix.",
        )
    if exponent.magnitude > _EXPONENT_BITS:
        raise UnsupportedError(
            f"a matrix power's exponent is too large: the limit is 2^{_EXPONENT_BITS} - 1, of either sign",
            "Diagonalise the matrix, and raise its eigenvalues to the power.",
        )
    if not int(exponent):
        return _diagonal(context, _scalar(context, 1), matrix.shape)
    base = _solved(context, matrix) if exponent.negative else matrix
    return by_squaring(base, abs(int(exponent)), partial(_product, context))


def _determinant(context: Context, expr: Any, place: Place) -> Steps[Value]:
    (matrix,) = yield from _matrices(expr.args, place, square=True)
    return determinant(matrix, _scalar(context, 1)).simplest


def _trace(context: Context, expr: Any, place: Place) -> Steps[Value]:
    (matrix,) = yield from _matrices(expr.args, place, square=True)
    return sum(matrix.diagonal(), _scalar(context, 0)).simplest


def _dot_product(left: Value, right: Value) -> Value:
    return add([(a * b).simplest for a, b in zip(entries_of(left), entries_of(right), strict=True)])


def _hadamard_power(context: Context, expr: Any, place: Place) -> Steps[Value]:
    values = yield from each(expr.args, place)
    arrays = (value if isinstance(value, np.ndarray) else np.array(entries_of(value)) for value in values)
    pairs = np.broadcast(*arrays)
    return shaped([context.call("pow", [a.simplest, b.simplest], place) for a, b in pairs], pairs.shape)


def _apply(context: Context, expr: Any, place: Place) -> Steps[Value]:
    function, (matrix,) = expr.function, (yield from _matrices([expr.expr], place))
    entries = []
    for entry in matrix.flat:
        inside = context.bind(place, {function.variables[0]: entry.simplest})
        entries.append(as_number((yield function.expr, inside)))
    return shaped(entries, matrix.shape)


def _slice(context: Context, expr: Any, place: Place) -> Steps[Value]:
    (matrix,) = yield from _matrices([expr.parent], place)
    if not all(bound.is_Integer for bound in (*expr.rowslice, *expr.colslice)):
        raise UnsupportedError("a MatrixSlice has bounds that are not fixed", _FIX_SIZE)
    return matrix[slice(*map(int, expr.rowslice)), slice(*map(int, expr.colslice))]


def _blocks(context: Context, expr: Any, place: Place) -> Steps[Value]:
    rows = []
    for row in expr.blocks.tolist():
        rows.append((yield from _matrices(row, place)))
    return np.block(rows)


def _from_diagonal(context: Context, expr: Any, place: Place) -> Steps[Value]:
    (matrix,) = yield from _matrices(expr.args, place)
    if isinstance(expr, mx.DiagMatrix):
        return _diagonal(context, matrix.ravel(), (matrix.size,) * 2)
    return _diagonal(context, matrix.diagonal(), matrix.shape)


def conjugated(matrix: Matrix) -> Value:
    return _mapped(lambda entry: entry.conjugate, matrix)


RULES: dict[type, Rule] = {
    **dict.fromkeys([sp.ImmutableDenseMatrix, sp.ImmutableSparseMatrix], _explicit),
    **dict.fromkeys([sp.ImmutableDenseNDimArray, sp.ImmutableSparseNDimArray], _explicit),
    **dict.fromkeys([mx.Identity, mx.ZeroMatrix, mx.OneMatrix], _as_explicit),
    **dict.fromkeys([mx.PermutationMatrix, mx.CompanionMatrix, DFT, IDFT], _as_explicit),
    sp.MatrixSymbol: _symbol,
    mx.FunctionMatrix: _function_matrix,
    mx.MatAdd: on_operands(matrix_sum),
    mx.MatMul: matrix_product,
    **dict.fromkeys([mx.MatPow, mx.Inverse], _power),
    MatrixSolve: _solve,
    mx.Transpose: on_operands(lambda value: _as_matrix(value).T),
    mx.Adjoint: on_operands(lambda value: conjugated(_as_matrix(value).T)),
    mx.Trace: _trace,
    mx.Determinant: _determinant,
    mx.DotProduct: on_operands(_dot_product),
    mx.HadamardProduct: on_operands(partial(_entrywise, operator.mul, "the factors of a HadamardProduct")),
    mx.HadamardPower: _hadamard_power,
    mx.KroneckerProduct: on_operands(lambda *values: reduce(np.kron, map(_as_matrix, values))),
    ElementwiseApplyFunction: _apply,
    mx.MatrixSlice: _slice,
    **dict.fromkeys([mx.BlockMatrix, mx.BlockDiagMatrix], _blocks),
    **dict.fromkeys([mx.DiagMatrix, mx.DiagonalMatrix], _from_diagonal),
    mx.DiagonalOf: on_operands(lambda value: _as_matrix(value).diagonal()[:, None]),
}
