"""Fits all 24 parameters of eight Gaussians to unbinned events, from wrong starting values.

python examples/likelihood_fit.py [events]

It fits two data sets. In the first the peaks are resolved, and every parameter is recovered. The second has
the widths of the benchmark `mixture`. Those overlap so much that the events fix the density, but few of the
parameters: there the generating values need only lie in the fit's confidence region. It needs SciPy.
"""

import sys
import time

import numpy as np
import sympy as sp
from scipy.optimize import minimize
from scipy.stats import chi2

import alkajit

on_gpu = alkajit.device_count() > 0
place, fetch = (alkajit.to_device, alkajit.DeviceArray.numpy) if on_gpu else (np.asarray, np.asarray)
EVENTS = int(sys.argv[1]) if len(sys.argv) > 1 else 2**24 if on_gpu else 2**18

x = sp.Symbol("x", real=True)
weights, widths = sp.symbols("w:8", positive=True), sp.symbols("s:8", positive=True)
means = sp.symbols("m:8", real=True)
parameters = [*weights, *means, *widths]
density = sum(
    w * sp.exp(-((x - m) ** 2) / (2 * s**2)) / (s * sp.sqrt(2 * sp.pi))
    for w, m, s in zip(weights, means, widths, strict=True)
)
log_density = alkajit.lambdify([x, parameters], sp.log(density)).value_and_grad([parameters])

IS_WEIGHT = np.repeat([1.0, 0.0, 0.0], 8)
START = np.concatenate([np.tile([0.05, 0.2], 4), np.linspace(-3.2, 3.8, 8), np.full(8, 0.5)])
BOUNDS = [(0.001, 1)] * 8 + [(-6, 6)] * 8 + [(0.1, 3)] * 8


def cost(values, events):
    """The extended likelihood, in which the weights are yields, so that they need not add up to 1."""
    total, gradient = map(fetch, log_density.sum(events, values))  # one pass over the events
    return IS_WEIGHT @ values - total / EVENTS, IS_WEIGHT - gradient / EVENTS


def standard_errors(values):
    """Errors from the Fisher information. It is ill-conditioned, so this uses an SVD of its square root."""
    grid, step = np.linspace(-15, 15, 3001, retstep=True)
    logarithms, scores = log_density(grid, values)
    reached = logarithms > -100  # further out, the density underflows
    root = scores[:, reached] * np.sqrt(EVENTS * np.exp(logarithms[reached]) * step)
    axes, singular_values, _ = np.linalg.svd(root, full_matrices=False)
    return np.linalg.norm(axes / singular_values, axis=1)


def fit(title, narrowing):
    """Fit one data set, and return each parameter's distance from its true value, in standard errors."""
    truth = np.concatenate([np.full(8, 0.125), np.arange(8) - 3.5, (0.6 + 0.1 * np.arange(8)) / narrowing])
    rng = np.random.default_rng(0)
    events = place(
        np.hstack([rng.normal(m, s, rng.poisson(EVENTS * w)) for w, m, s in truth.reshape(3, 8).T])
    )
    at_truth, _ = cost(truth, events)

    start, options = time.perf_counter(), {"ftol": 1e-6 / EVENTS, "maxiter": 3000}
    result = minimize(cost, START, args=(events,), method="SLSQP", jac=True, bounds=BOUNDS, options=options)
    seconds = time.perf_counter() - start
    fitted = result.x.reshape(3, 8)[:, np.argsort(result.x[8:16])].ravel()  # the peaks from left to right
    errors = standard_errors(fitted)

    where = "GPU" if on_gpu else "CPU"
    print(f"\n{title}: about {EVENTS:,} events on the {where}, {result.nfev} passes in {seconds:.2f} s.")
    print(f"{'':4}{'start':>9}{'true':>9}{'fitted':>9}{'error':>10}")
    for row in zip(parameters, START, truth, fitted, errors, strict=True):
        print("{!s:4}{:9.4f}{:9.4f}{:9.4f}{:10.2g}".format(*row))
    # By Wilks's theorem this is about chi-squared. It would be negative had the fit stopped short.
    ratio, limit = 2 * EVENTS * (at_truth - result.fun), chi2.isf(0.001, len(parameters))
    print(f"Twice the log-likelihood ratio of the fit to the truth: {ratio:.1f}, of at most {limit:.1f}.")
    if not 0 < ratio < limit:
        sys.exit(f"The fit does not agree with the truth. SciPy says: {result.message}")
    return abs(fitted - truth) / errors


worst = fit("Resolved peaks", narrowing=3).max()
print(f"Every parameter is within {worst:.1f} standard errors of its true value.")
if not worst < 4:
    sys.exit("That is too far.")
fit("Overlapping peaks", narrowing=1)
print("This likelihood has long, curved ridges, so that the errors only hint at how little is fixed.")
