"""Random programs that can be written in SymPy and evaluated in mpmath, with mpmath's derivatives of them.

A step is a function of a library, `Symbolic` or `Numeric`, and of three earlier values.
"""

import functools
import itertools
import random

import mpmath as mp
import numpy as np
import sympy as sp
from sympy.codegen.matrix_nodes import MatrixSolve
from sympy.matrices.expressions.matexpr import MatrixElement

import alkajit

_SHIFTS = 0.07, -0.13, 0.29
ENTRIES = 3  # of the table. The integer argument `n` is one of its indices.


class Symbolic:
    """SymPy's functions, and the constructs that are written differently in mpmath."""

    i, maximum, minimum = sp.I, sp.Max, sp.Min

    def __init__(self, table, n):
        self.table, self.n = table, n

    def __getattr__(self, name):
        return getattr(sp, {"conj": "conjugate", "fabs": "Abs"}.get(name, name))

    def entry(self, index):
        return self.table[index]

    def where(self, condition, if_true, if_false):
        return sp.Piecewise((if_true(), condition), (if_false(), True))

    def loop(self, is_product, term, last):
        k = sp.Dummy("k", integer=True)
        # SymPy's constructor would lift a Piecewise out of an inner loop, with that loop's index.
        loop = sp.Expr.__new__(sp.Product if is_product else sp.Sum, sp.S(term(k)), sp.Tuple(k, 1, last))
        loop.is_commutative = True
        return loop

    def unknown(self, rows, right_side, index):
        return MatrixElement(MatrixSolve(sp.ImmutableMatrix(rows), sp.ImmutableMatrix(right_side)), index, 0)

    def determinant(self, rows):
        return sp.Determinant(sp.ImmutableMatrix(rows))


class Numeric(Symbolic):
    i, maximum, minimum = mp.j, max, min

    def __getattr__(self, name):
        return getattr(mp, name)

    def where(self, condition, if_true, if_false):
        return if_true() if condition else if_false()

    def loop(self, is_product, term, last):
        return (mp.fprod if is_product else mp.fsum)(term(mp.mpf(k)) for k in range(1, int(last) + 1))

    def entry(self, index):
        return self.table[int(index)]

    def unknown(self, rows, right_side, index):
        return mp.lu_solve(rows, right_side)[index]

    def determinant(self, rows):
        return mp.det(rows)


ARITHMETIC = [
    lambda m, a, b, c: a * b + c,
    lambda m, a, b, c: (a + b - c) / 2,
    lambda m, a, b, c: a * b * c,
    lambda m, a, b, c: a**3 / 3 - b,
    lambda m, a, b, c: a / (3 + b * b),
    lambda m, a, b, c: c / m.sqrt(5 + a * a + b * b),
    lambda m, a, b, c: b / (2 + m.exp(a / 2)),
    lambda m, a, b, c: m.sin(a / 2) * m.cos(b / 2),
    lambda m, a, b, c: m.log(3 + a * a) - 1,
    lambda m, a, b, c: (3 + a * a) ** (b / 4),
]
SPECIAL = [
    lambda m, a, b, c: m.erf(m.re(a)) * b,
    lambda m, a, b, c: m.besselj(1, m.re(a)) + m.gamma(2 + m.sin(m.re(b))) / 2,
    lambda m, a, b, c: m.atan2(m.re(a), 2 + m.cos(m.re(b))) * m.sinc(c / 2),
    lambda m, a, b, c: m.beta(1 + m.re(a) ** 2, 2 + m.tanh(m.re(b))),
]


def _of_reals(step):
    """The step on real parts. They are shifted, so that an earlier step's constant lies on no kink."""
    return lambda m, *values: step(
        m, *(m.re(one) + shift for one, shift in zip(values, _SHIFTS, strict=True))
    )


BRANCHES = [  # where a side is not taken, it is NaN or has an infinite derivative
    _of_reals(step)
    for step in [
        lambda m, a, b, c: m.where(a > 0, lambda: m.sqrt(a) * b, lambda: c * m.sqrt(-a)),
        lambda m, a, b, c: m.where(a > b, lambda: m.log(a - b) / 4, lambda: c),
        lambda m, a, b, c: m.where(a > 0, lambda: m.sqrt(a), lambda: 1),
        lambda m, a, b, c: m.sqrt(m.maximum(a, 0)) * b,
        lambda m, a, b, c: m.sqrt(m.maximum(a, 0) + m.maximum(b, 0)),
        lambda m, a, b, c: m.maximum(a, 0) ** 3 / 3,
        lambda m, a, b, c: m.maximum(a, 0) ** 1.5 + m.minimum(b, c),
        lambda m, a, b, c: m.fabs(a) * m.floor(b),
    ]
]
COMPLEX = [
    lambda m, a, b, c: m.exp(m.i * m.re(a)) * b,
    lambda m, a, b, c: a / (m.re(b) + 2 * m.i),
    lambda m, a, b, c: m.conj(a) * b + m.im(c),
    lambda m, a, b, c: m.sqrt(m.re(a) + m.i * (1 + m.re(b) ** 2)),
]
TABLES = [
    lambda m, a, b, c: m.entry(0) * a + m.entry(2) ** 2,
    lambda m, a, b, c: m.sin(m.entry(m.n)) * a,
    lambda m, a, b, c: m.entry(m.n) * m.entry(2 - m.n),
    lambda m, a, b, c: m.loop(False, lambda k: m.entry(k) * m.entry(k - 1) * a**k, m.n),
]


def _loop(rng, body):
    is_product, count = rng.random() < 0.4, rng.choice([None, None, 2, 40])

    def step(m, a, b, c):
        def term(k):
            value = body(m, a + b / (k + 6), b, c) / (k + 1) ** 2
            return 1 + value if is_product else value

        return m.loop(is_product, term, m.n if count is None else count)

    return step


def _branch(rng, body):
    return lambda m, a, b, c: m.where(m.re(c) > 0.1, lambda: body(m, a, b, m.sqrt(m.re(c))), lambda: b)


def _system(rng):
    """A matrix with zeros, which is well conditioned since each row and column has one large entry."""
    size, density = rng.randint(2, 5), rng.choice([0.5, 0.9, 1])
    large, is_solve, unknown = rng.sample(range(size), size), rng.random() < 0.7, rng.randrange(size)
    terms = [
        [(rng.randrange(3), rng.uniform(-1, 1) if rng.random() < density else 0) for _ in range(size + 1)]
        for _ in range(size)
    ]

    def step(m, *values):
        rows = [[values[at] * scale / 8 if scale else 0 for at, scale in row] for row in terms]
        right_side = [row.pop() * 8 for row in rows]
        for row, column in zip(rows, large, strict=True):
            row[column] += 1
        return m.unknown(rows, right_side, unknown) if is_solve else m.determinant(rows)

    return step


def _step(rng, is_complex, depth=0):
    kind = rng.random()
    if kind < 0.2 and depth < 2:
        return rng.choice([_loop, _loop, _branch])(rng, _step(rng, is_complex, depth + 1))
    if kind > 0.93:
        return _system(rng)
    groups = [ARITHMETIC, ARITHMETIC, BRANCHES, BRANCHES, TABLES, SPECIAL, *[COMPLEX] * is_complex]
    return rng.choice(rng.choice(groups))


class RandomProgram:
    """A function of some scalars, a table and an integer, with one point for each value of the integer."""

    def __init__(self, seed, scalars, outputs, steps, is_complex=False):
        rng = random.Random(seed)
        self.steps = [
            (_step(rng, is_complex), [*rng.sample(range(max(count - 7, 0), count), 2), rng.randrange(count)])
            for count in range(scalars, scalars + steps)
        ]
        self.outputs = [scalars + steps - 1, *(rng.randrange(scalars + steps) for _ in range(outputs - 1))]
        self.is_complex = [is_complex and rng.random() < 0.3 for _ in range(scalars)]
        self.is_complex += [is_complex and rng.random() < 0.2] * ENTRIES
        draws = np.random.default_rng(seed).uniform(-1, 1, (2, scalars + ENTRIES, ENTRIES)).astype("float32")
        self.columns = [
            re + 0.5j * im if one else re for one, re, im in zip(self.is_complex, *draws, strict=True)
        ]
        self._real = {} if is_complex else {"real": True}
        self.scalars = sp.symbols(f"x:{scalars}", **self._real)
        self.table = sp.IndexedBase("c", shape=(ENTRIES,), **self._real)
        self.variables = [*self.scalars, *map(self.table.__getitem__, range(ENTRIES))]

    def compiled(self, **options):
        n, values, assignments = sp.Symbol("n", integer=True), list(self.scalars), []
        for step, operands in self.steps:
            value = step(Symbolic(self.table, n), *(values[at] for at in operands))
            values.append(sp.Dummy(**self._real))
            assignments.append((values[-1], value))
        outputs = [values[at] for at in self.outputs]
        arguments = [self.scalars, self.table, n]
        return alkajit.lambdify(arguments, outputs, cse=lambda _: (assignments, outputs), **options)

    @property
    def values(self):
        return self.columns[:-ENTRIES], np.array(self.columns[-ENTRIES:]), np.arange(ENTRIES)

    def derivatives(self, order, wrt):
        """The array (outputs, *[variables] * order, points), by the variables of these numbers."""
        with mp.workprec(40):
            return np.stack([self._derivatives(order, wrt, n) for n in range(ENTRIES)], -1)

    def _derivatives(self, order, wrt, n):
        @functools.cache
        def evaluate(*parts):
            values = [mp.mpc(re, im) if im else re for re, im in zip(parts[::2], parts[1::2], strict=True)]
            values, library = values[:-ENTRIES], Numeric(values[-ENTRIES:], n)
            for step, operands in self.steps:
                values.append(mp.mpmathify(step(library, *(values[at] for at in operands))))
            return mp.matrix([values[at] for at in self.outputs])

        point = [mp.mpf(float(part)) for column in self.columns for part in (column[n].real, column[n].imag)]

        @functools.cache
        def by_parts(*parts):
            orders = [parts.count(part) for part in range(len(point))]
            return np.array(list(mp.diff(evaluate, point, orders)), complex)

        def by_variables(numbers):  # Wirtinger's derivative is (d/dx - i d/dy) / 2
            sums = (
                [(2 * at, 0.5), (2 * at + 1, -0.5j)] if self.is_complex[at] else [(2 * at, 1)]
                for at in numbers
            )
            products = (zip(*terms, strict=True) for terms in itertools.product(*sums))
            return sum(np.prod(weights) * by_parts(*sorted(parts)) for parts, weights in products)

        found = list(map(by_variables, itertools.product(wrt, repeat=order)))
        return np.transpose(found).reshape(len(self.outputs), *[len(wrt)] * order)
