"""Differentiates a linear solve by the implicit function theorem: dx = inverse(A) @ (db - dA @ x).

The inverse costs about as much as one sweep through the elimination, so this serves Jacobians, not gradients.
"""

import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np

from alkajit.frontend.functions.complex_numbers import Complex, choose
from alkajit.frontend.functions.custom_derivatives import set_holomorphic_derivative
from alkajit.frontend.functions.values import Matrix
from alkajit.ir import Op, Term
from .elimination import solve, solve_from_right

_MIN_GAIN = 3  # in the work for each column, to repay the inverse


def solve_with_implicit_derivative(matrix: Matrix, right_sides: Matrix) -> Matrix:
    """Solve `matrix @ x = right_sides`, with custom derivatives unless the matrix is small or sparse."""
    size = len(matrix)
    per_row = sum(not (z.is_real and z.re.is_constant(0)) for z in matrix.flat) / max(size, 1)
    # A column takes about size*per_row**2 products through the elimination, and size**2 by the inverse.
    if per_row**2 <= _MIN_GAIN * size:
        return solve(matrix, right_sides)
    # An inverse is solved for, and differentiated, by rows. By columns, the error of a product with it would
    # grow with the square of the condition number.
    is_inverse = _is_identity(right_sides)
    system, residuals = _residuals(matrix.T if is_inverse else matrix, right_sides)
    solution = (solve_from_right if is_inverse else solve)(matrix, right_sides)
    if _may_be_definite(matrix):  # a kernel then skips the pivoting, unless some point needs it
        is_definite, unpivoted = _solve_symmetric(matrix, right_sides)
        if is_inverse:  # the lower half takes less back substitution. With pivots, this would cost accuracy.
            unpivoted = np.where(np.tri(size, dtype=bool), unpivoted, unpivoted.T)
        pairs = zip(unpivoted.flat, solution.flat, strict=True)
        solution.flat[:] = [choose(is_definite, *pair) for pair in pairs]
    for (row, column), unknown in np.ndenumerate(solution.T if is_inverse else solution):
        set_holomorphic_derivative(unknown, [system, *residuals[:, column]], _by_residual, row)
    return solution


def _is_identity(matrix: Matrix) -> bool:
    rows, columns = matrix.shape
    return rows == columns and all(
        z.is_real and z.re.is_constant(int(row == column)) for (row, column), z in np.ndenumerate(matrix)
    )


def _may_be_definite(matrix: Matrix) -> bool:
    """Whether a matrix is real and symmetric as written, with no constant 0 on its diagonal."""
    pairs = zip(matrix.flat, matrix.T.flat, strict=True)
    is_symmetric = all(a.is_real and a.re.position == b.re.position for a, b in pairs)
    return is_symmetric and not any(z.re.is_constant(0) for z in matrix.diagonal())


def _solve_symmetric(matrix: Matrix, right_sides: Matrix) -> tuple[Term, Matrix]:
    """Solve by an LDL^T factorisation. That is stable where the returned condition holds: D is positive."""
    size, rows = len(matrix), np.hstack([matrix, right_sides])
    for step, pivots in enumerate(rows):
        # Beside this guard against 0, the optimiser may change how a pivot is rounded.
        pivot = pivots[step].re
        divisor = choose(pivot.lift(0).below(abs(pivot)), pivot, pivot.lift(1))
        scaled = [z / divisor for z in pivots[step + 1 :]]
        for row, column in itertools.product(range(step + 1, size), range(step + 1, len(pivots))):
            if row <= column:
                rows[row, column] -= pivots[row] * scaled[column - step - 1]
        pivots[step + 1 :] = scaled
    solution = rows[:, size:]
    for row in reversed(range(size)):
        for later, column in itertools.product(range(row + 1, size), range(solution.shape[1])):
            solution[row, column] -= rows[row, later] * solution[later, column]
    return functools.reduce(operator.and_, (z.re.lift(0).below(z.re) for z in rows.diagonal())), solution


def _residuals(matrix: Matrix, right_sides: Matrix) -> tuple[Complex, Matrix]:
    """Placeholders for the system, and for `right_sides - matrix @ x` with x held fixed."""
    entries = np.hstack([matrix, right_sides])
    first, *rest = [part for z in entries.flat for part in (z.re, z.im)]
    system = Complex.of(first.structure(Op.PLACEHOLDER, *rest, slot=len(matrix)))
    is_real, numbers = all(z.is_real for z in entries.flat), itertools.count()
    residuals = np.empty(right_sides.shape, object)
    for (row, column), right_side in np.ndenumerate(right_sides):
        re, im = (system.re.structure(Op.PLACEHOLDER, slot=next(numbers)) for _ in range(2))
        residuals[row, column] = residual = Complex.of(re) if is_real else Complex(re, im)
        set_holomorphic_derivative(residual, [system, right_side, *matrix[row]], _of_residual, column)
    return system, residuals


def _by_residual(row: int, at: int, operands: Sequence[Complex]) -> Complex:
    entry: Complex = _solution_and_inverse(operands[0].re)[1][row, at - 1]
    return entry


def _of_residual(column: int, at: int, operands: Sequence[Complex]) -> Complex:
    system = operands[0].re
    return Complex.of(system.lift(1)) if at == 1 else -_solution_and_inverse(system)[0][at - 2, column]


def _solution_and_inverse(system: Term) -> tuple[Matrix, Matrix]:
    """Solve a placeholder's system again, and invert its matrix. Value numbering shares the elimination."""
    memo: dict[int, tuple[Matrix, Matrix]] = system.builder.memo
    if system.position not in memo:
        size, parts, one = system.node.number, system.operands, Complex.of(system.lift(1))
        entries = np.array(list(map(Complex, parts[::2], parts[1::2])), object).reshape(size, -1)
        identity = np.full((size, size), Complex.of(system.lift(0)), object)
        np.fill_diagonal(identity, one)
        matrix, right_sides = np.hsplit(entries, [size])
        if _is_identity(right_sides):  # the system is then an inverse's, transposed
            solution = inverse = solve_with_implicit_derivative(matrix.T, identity).T
        else:
            solution, inverse = (solve_with_implicit_derivative(matrix, b) for b in (right_sides, identity))
        memo[system.position] = solution, inverse
    return memo[system.position]
