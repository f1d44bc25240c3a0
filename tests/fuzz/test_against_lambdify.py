"""Random formulas on realistic magnitudes: the default never loses much more than `sympy.lambdify` does."""

import functools
import math
import operator
import random
import warnings

import mpmath as mp
import numpy as np
import pytest
import scipy.special
import sympy as sp

import alkajit

POINTS, FORMULAS = 12, 25
MAX_LOSS = 100  # times NumPy's error, or times one rounding where NumPy's is smaller
WORST_CONDITION = 20  # of the result, by the arrays of floats. Scalars and integers are exact.
SYMBOLS = sp.symbols("a k m t t0 x y")
SI_CONSTANTS = [
    6.62607015e-34,
    9.1093837e-31,
    1.602176634e-19,
    1.380649e-23,
    6.6743e-11,
    2.99792458e8,
    5.97e24,
]
COEFFICIENTS = [1, 1, 1, -1, -1, -1, 2, -3, sp.S.Half, sp.Rational(-1, 3), sp.pi, 0.1, 1000]
EXPONENTS = [2, 2, 3, -1, -2, 5, sp.S.Half, -sp.S.Half, sp.Rational(3, 2), 0.3]
FUNCTIONS = [sp.exp, sp.log, sp.sin, sp.cos, sp.tanh, sp.atan, sp.erf, sp.Abs, sp.gamma]
# By kind: a number, given the generator and the size that it drew for the whole call.
MAGNITUDES = {
    "ordinary": lambda rng, _: rng.choice([1, 1, -1]) * 10 ** rng.uniform(-1, 1),
    "small": lambda rng, _: 10 ** rng.uniform(-9, -3),
    "SI": lambda rng, constant: constant * rng.choice([1, rng.uniform(0.5, 2)]),
    "seconds": lambda rng, _: 1.7e9 + rng.choice([0, 36, rng.uniform(0, 1000)]),
    "nanoseconds": lambda rng, _: 1_700_000_000_123_456_789 + rng.randrange(10 ** rng.randrange(10)),
    "count": lambda rng, _: rng.randrange(1, 10 ** rng.randrange(1, 10)),
}


def formula(rng, depth):
    """As people write them: mostly sums of products, whose terms are often alike."""
    if not depth:
        return rng.choice(SYMBOLS)
    parts = [formula(rng, rng.randrange(depth)) for _ in range(rng.randrange(2, 5))]
    first = formula(rng, depth - 1)
    match rng.randrange(8):
        case 0 | 1:
            return sum((rng.choice(COEFFICIENTS) * part for part in parts), first + rng.choice([0, 0, 1]))
        case 2:
            return functools.reduce(rng.choice([operator.mul, operator.truediv]), parts[:2], first)
        case 3:
            return first ** rng.choice([*EXPONENTS, parts[0]])
        case 4:
            return rng.choice(FUNCTIONS)(rng.choice([1, -1]) * first)
        case 5:
            renamed = first.xreplace(dict(zip(SYMBOLS, rng.sample(SYMBOLS, len(SYMBOLS)), strict=True)))
            return first - renamed + rng.choice([0, 0, parts[0]])
        case 6:
            return sp.Piecewise((first, parts[0] > parts[1]), (parts[-1], True))
    return first * parts[0]


def draw_values(rng, dtype):
    """Each is an array or a Python number. Some repeat an earlier one."""
    kinds, constant, values = rng.sample(list(MAGNITUDES), 2), rng.choice(SI_CONSTANTS), []
    for _ in SYMBOLS:
        draw = MAGNITUDES[rng.choice(["ordinary", *kinds])]
        column = np.array([draw(rng, rng.choice([constant, *SI_CONSTANTS])) for _ in range(POINTS)])
        if values and rng.random() < 0.25:
            column = np.broadcast_to(rng.choice(values), POINTS).copy()
        keeps_integers = column.dtype.kind == "i" and dtype == "float64"
        values.append(
            column[0].item() if rng.random() < 0.5 else column if keeps_integers else column.astype(dtype)
        )
    if not any(map(np.ndim, values)):
        values[0] = np.full(POINTS, values[0], dtype)
    return values


def by_numpy(expr, values):
    """A function of a scalar gives a Python float here, so that a float32 formula stays float32."""

    def weak(function):
        return lambda *operands: result.item() if not np.ndim(result := function(*operands)) else result

    def select(conditions, choices, default):
        chosen = np.select(np.broadcast_arrays(*conditions, *choices)[: len(conditions)], choices, default)
        return chosen.astype(precision) if chosen.ndim and chosen.dtype.kind == "f" else chosen

    precision = np.float32 if any(getattr(value, "dtype", None) == np.float32 for value in values) else float
    names = {name: weak(getattr(np, name)) for name in ["exp", "log", "sin", "cos", "tanh", "arctan", "sqrt"]}
    names |= {"erf": weak(scipy.special.erf), "gamma": weak(scipy.special.gamma), "select": weak(select)}
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return np.broadcast_to(sp.lambdify(SYMBOLS, expr, [names, "numpy"])(*values), POINTS)
        except (ArithmeticError, AttributeError, TypeError, ValueError):  # as for a huge Python integer
            return None


def bounded(function):
    """mpmath's time grows with its operand's size."""
    return lambda value: function(value) if abs(value) < 1e20 else mp.nan


def exact_if_well_conditioned(function, values, point):
    def at(nudged=None):
        operands = [mp.mpf(value[point].item() if np.ndim(value) else value) for value in values]
        if nudged is not None:
            operands[nudged] *= 1 + mp.mpf(2) ** -100
        return mp.mpmathify(function(*operands))

    floats = [n for n, value in enumerate(values) if np.ndim(value) and value.dtype.kind == "f"]
    try:
        with mp.workprec(600):
            value = at()
            change = sum(abs(at(n) - value) for n in floats) * mp.mpf(2) ** 100
            return value.real if not value.imag and change <= WORST_CONDITION * abs(value) else None
    except (ArithmeticError, TypeError, ValueError):
        return None


def losses(seed, device, dtype):
    """For each well-conditioned point that NumPy computes: our error over NumPy's, and what to print."""
    rng, info = random.Random(seed), np.finfo(dtype)
    try:
        expr = formula(rng, rng.randrange(1, 4))
    except (TypeError, ValueError, OverflowError):  # such as a comparison with zoo
        return
    if expr.has(sp.I, sp.zoo, sp.nan, sp.re, sp.im, sp.arg) or not expr.free_symbols:
        return
    f = alkajit.lambdify(SYMBOLS, expr, device=device)
    names = {name: bounded(getattr(mp, name)) for name in ["exp", "sin", "cos", "tanh", "erf", "gamma"]}
    names["Abs"] = lambda value: mp.nan if mp.im(value) else abs(value)  # Python's powers may be complex
    oracle = sp.lambdify(SYMBOLS, expr, [names, "mpmath"])
    for _ in range(2):
        values = draw_values(rng, dtype)
        if any(isinstance(power.exp, sp.Expr) and not power.exp.is_number for power in expr.atoms(sp.Pow)):
            # Python would work out an integer's power exactly, however long that takes.
            values = [float(value) if type(value) is int else value for value in values]
        if (theirs := by_numpy(expr, values)) is None or np.iscomplexobj(theirs):
            continue
        ours = np.broadcast_to(f(*values), POINTS)
        assert ours.dtype == dtype
        for point in np.flatnonzero(np.isfinite(theirs.astype(float))):
            value = exact_if_well_conditioned(oracle, values, point)
            if value is not None and (not value or 1000 * info.tiny < abs(value) < info.max / 1000):
                rounding = float(info.eps) * abs(value) or float(info.tiny)
                error, allowed = (
                    abs(mp.mpf(one[point].item()) - value) for one in (ours, theirs.astype(float))
                )
                given = [one[point] if np.ndim(one) else one for one in values]
                used = {symbol: one for symbol, one in zip(SYMBOLS, given, strict=True) if expr.has(symbol)}
                # Where NumPy has no digit, anything is as good.
                loss = 0 if allowed > abs(value) / 2 else error / max(allowed, rounding)
                yield math.inf if mp.isnan(loss) else loss, (seed, expr, used, ours[point], theirs[point])


@pytest.mark.parametrize("group", range(4))
def test_no_well_conditioned_point_loses_much_more_than_numpy(device, dtype, group, rounds):
    seeds = range(group * FORMULAS * rounds, (group + 1) * FORMULAS * rounds)
    found = [one for seed in seeds for one in losses(seed, device, dtype)]
    assert len(found) > 4 * len(seeds)
    assert not [case for loss, case in found if loss > MAX_LOSS]
