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
class Probe:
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


def compared(probes, *, dtype="float64", **options):
    """For each probe, by point: the first and second derivatives that we give, and the expected ones."""
    groups = [[sp.Dummy(**one.assumptions0) for one in probe.args] for probe in probes]
    exprs = [sp.Subs(one.expr, one.args, own) for one, own in zip(probes, groups, strict=True)]
    task = alkajit.lambdify(sp.flatten(groups), exprs, **options)._task
    length = max(len(probe.points) for probe in probes)
    columns = [np.resize(one, length) for probe in probes for one in zip(*probe.points, strict=True)]
    columns = [
        one.astype(np.result_type(dtype, np.complex64) if one.dtype == complex else dtype) for one in columns
    ]
    starts = itertools.accumulate(map(len, groups), initial=0)
    wanted = tuple(
        WrtArg(start + at) for probe, start in zip(probes, starts, strict=False) for at in probe.variables
    )
    turn = _TURN if task.abstract_eval(columns).results[0].dtype.kind == "c" else 1.0
    picks = np.eye(max(len(probe.variables) for probe in probes), dtype=dtype)[..., None]
    picks = [picks[number] for probe in probes for number in range(len(probe.variables))]
    # A pullback's derivative by its cotangent is the function's own, so one kernel gives both orders.
    by_cotangents = tuple(WrtArg(len(columns) + number) for number in range(len(probes)))
    twice = task.pullback(wanted, tuple(range(len(probes)))).pullback(
        by_cotangents + wanted, tuple(range(len(wanted)))
    )
    results = twice([*columns, *[turn] * len(probes), *picks])
    later = iter(results[len(probes) :])
    for probe, firsts in zip(probes, results, strict=False):
        count = len(probe.variables)
        seconds = np.vstack([next(later)[:count] for _ in range(count)]).conj()
        expected = probe.expected[:, 1 + count :] * np.conj(turn)
        expected = expected if seconds.dtype.kind == "c" else expected.real
        got = np.vstack([firsts[:count], seconds]).T[: len(probe.points)]
        yield probe, got, np.hstack([probe.expected[:, 1 : 1 + count], expected])
