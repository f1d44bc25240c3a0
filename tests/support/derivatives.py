"""First and second derivatives of many functions in one kernel, beside mpmath's differences."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mpmath as mp
import numpy as np
import sympy as sp

import alkajit
from alkajit.frontend.transforms import WrtArg

_TURN = 0.6 + 0.8j  # a cotangent that involves both parts
_STEP = 2.0**-50


@dataclass(frozen=True, eq=False)
class Case:
    expr: sp.Expr
    args: Sequence[sp.Symbol]
    variables: Sequence[int]  # which of the arguments
    exact: Callable
    points: Sequence[Sequence[complex]]

    @functools.cached_property
    def expected(self):
        """By point: the value, then the first derivatives, and then the rows of the second ones."""
        with mp.workprec(240):
            return np.array([self._differences(point) for point in self.points])

    def _differences(self, point):
        # A step stays on its axis, and so on its side of a cut.
        steps = [_STEP * (min(abs(one), 1) or 1) * (1j if one.imag and not one.real else 1) for one in point]

        @functools.cache
        def at(*moves):
            counts = [sum(sign for index, sign in moves if index == own) for own in range(len(point))]
            moved = (
                mp.mpmathify(one) + k * mp.mpmathify(h)
                for one, k, h in zip(point, counts, steps, strict=True)
            )
            return mp.mpmathify(self.exact(*(one if one.imag else one.real for one in moved)))

        def second(j, k):
            if j == k:
                return (at((j, 1)) - 2 * at() + at((j, -1))) / steps[j] / steps[j]
            corners = (at(*sorted([(j, s), (k, t)])) * s * t for s in (1, -1) for t in (1, -1))
            return sum(corners) / 4 / steps[j] / steps[k]

        firsts = [(at((j, 1)) - at((j, -1))) / 2 / steps[j] for j in self.variables]
        seconds = itertools.starmap(second, itertools.product(self.variables, repeat=2))
        return [complex(one) for one in (at(), *firsts, *seconds)]


def compared(cases, *, dtype="float64", **options):
    """For each case, by point: the first and second derivatives that we give, and the expected ones."""
    groups = [[sp.Dummy(**one.assumptions0) for one in case.args] for case in cases]
    exprs = [sp.Subs(one.expr, one.args, own) for one, own in zip(cases, groups, strict=True)]
    function = alkajit.lambdify(sp.flatten(groups), exprs, **options)._function
    length = max(len(case.points) for case in cases)
    columns = [np.resize(one, length) for case in cases for one in zip(*case.points, strict=True)]
    columns = [
        one.astype(np.result_type(dtype, np.complex64) if one.dtype == complex else dtype) for one in columns
    ]
    starts = itertools.accumulate(map(len, groups), initial=0)
    wanted = tuple(
        WrtArg(start + at) for case, start in zip(cases, starts, strict=False) for at in case.variables
    )
    turn = _TURN if function.abstract_eval(columns).results[0].dtype.kind == "c" else 1.0
    picks = np.eye(max(len(case.variables) for case in cases), dtype=dtype)[..., None]
    picks = [picks[number] for case in cases for number in range(len(case.variables))]
    # A pullback's derivative by its cotangent is the function's own, so one kernel gives both orders.
    by_cotangents = tuple(WrtArg(len(columns) + number) for number in range(len(cases)))
    twice = function.pullback(wanted, tuple(range(len(cases)))).pullback(
        by_cotangents + wanted, tuple(range(len(wanted)))
    )
    results = twice([*columns, *[turn] * len(cases), *picks])
    later = iter(results[len(cases) :])
    for case, firsts in zip(cases, results, strict=False):
        count = len(case.variables)
        seconds = np.vstack([next(later)[:count] for _ in range(count)]).conj()
        expected = case.expected[:, 1 + count :] * np.conj(turn)
        expected = expected if seconds.dtype.kind == "c" else expected.real
        got = np.vstack([firsts[:count], seconds]).T[: len(case.points)]
        yield case, got, np.hstack([case.expected[:, 1 : 1 + count], expected])
