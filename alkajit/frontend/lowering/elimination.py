"""Gaussian elimination with partial pivoting. Each point picks its own pivots, by selects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from alkajit.frontend.functions.complex_numbers import Complex, choose
from alkajit.frontend.functions.custom_derivatives import set_holomorphic_derivative
from alkajit.frontend.functions.values import Matrix
from alkajit.ir import Op, Term

# Up to here a determinant's derivatives are its cofactors. For n rows, those take n**5 operations.
_MAX_COFACTOR_ROWS = 4


class _RowOperation(NamedTuple):
    """Swaps a row with the pivots' row where a condition holds, or subtracts a multiple of that from it."""

    pivot_row: int
    row: int
    condition_or_factor: Term | Complex


def determinant(matrix: Matrix, one: Complex) -> Complex:
    """Compute the determinant as the signed product of the pivots. `one` is the constant 1."""
    (rows, operations), sign = _triangular(matrix, Op.LT), one
    for _, _, swap in operations:
        if isinstance(swap, Term):
            sign = choose(swap, -sign, sign)
    for number, row in enumerate(rows):
        sign *= row[number]
    if 1 < len(matrix) <= _MAX_COFACTOR_ROWS:
        set_holomorphic_derivative(sign, list(matrix.flat), _cofactor)
    return sign


def _cofactor(index: int, entries: Sequence[Complex]) -> Complex:
    size = math.isqrt(len(entries))
    row, column = divmod(index, size)
    minor = np.delete(np.delete(np.array(entries, object).reshape(size, size), row, 0), column, 1)
    value = determinant(minor, Complex.of(entries[0].re.lift(1)))
    return -value if (row + column) % 2 else value


def _quotient_partial(at: int, operands: Sequence[Complex]) -> Complex:
    """The partial derivative of top/pivot by operand `at`. It is not finite at a zero pivot, on purpose."""
    top, pivot = operands
    return -(top / pivot) / pivot if at else pivot.reciprocal  # a finite one would make later steps wrong


def solve(matrix: Matrix, right_sides: Matrix) -> Matrix:
    """Solve `matrix @ x = right_sides`. A singular matrix gives infinities, NaN or huge values."""
    size = len(matrix)
    rows, _ = _triangular(np.hstack([matrix, right_sides]), Op.BELOW)
    solution = np.empty(right_sides.shape, object)
    for number, row in reversed(list(enumerate(rows))):
        for column, rest in enumerate(row[size:]):
            for later in range(number + 1, size):
                rest -= row[later] * solution[later, column]
            solution[number, column] = rest / row[number]
    return solution


def solve_from_right(matrix: Matrix, right_sides: Matrix) -> Matrix:
    """Solve `x @ matrix = right_sides`, with the elimination and the pivots that `solve` uses."""
    rows, operations = _triangular(matrix, Op.BELOW)
    solution = right_sides.copy()
    for x in solution:
        for number, row in enumerate(rows):
            for earlier in range(number):
                x[number] -= x[earlier] * rows[earlier][number]
            x[number] /= row[number]
        for first, second, by in reversed(operations):
            if isinstance(by, Term):
                x[first], x[second] = choose(by, x[second], x[first]), choose(by, x[first], x[second])
            else:
                x[first] -= by * x[second]
    return solution


def _triangular(matrix: Matrix, less: Op) -> tuple[list[list[Complex]], list[_RowOperation]]:
    """Return the rows after Gaussian elimination, and the operations that gave them.

    `less` tests for a pivot of 0. With LT the pivots keep their rounding, so those that are 0 stay so.
    """
    rows, operations = [list(row) for row in matrix], []
    for step, pivots in enumerate(rows):
        for number, row in enumerate(rows[step + 1 :], step + 1):
            if row[step].larger_part.is_constant(0):
                continue
            swap = pivots[step].larger_part.below(row[step].larger_part)
            for column in range(step, len(row)):
                a, b = pivots[column], row[column]
                pivots[column], row[column] = choose(swap, b, a), choose(swap, a, b)
            operations.append(_RowOperation(step, number, swap))
        # Under a pivot of 0 there are only zeros, and the determinant must be 0, not NaN.
        size = pivots[step].larger_part
        divisor = choose(size.lift(0).apply(less, size), pivots[step], size.lift(1))
        for number, row in enumerate(rows[step + 1 :], step + 1):
            factor = row[step] / divisor
            set_holomorphic_derivative(factor, [row[step], pivots[step]], _quotient_partial)
            operations.append(_RowOperation(step, number, factor))
            for column in range(step + 1, len(row)):
                row[column] -= factor * pivots[column]
    return rows, operations  # entries left of the diagonal are stale, not 0
