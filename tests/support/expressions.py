"""Builds SymPy expressions that stay as they are written."""

import numpy as np
import sympy as sp


def add(*terms):
    return sp.Add(*terms, evaluate=False)


def mul(*factors):
    return sp.Mul(*factors, evaluate=False)


def iterate(step, start, count):
    for _ in range(count):
        start = step(start)
    return start


def doubling(start, depth):
    """A graph that is 2**depth nodes as a tree, and its value where `start` is 1."""
    expr, value = start, 1.0
    for _ in range(depth):
        expr = sp.Add(sp.sin(expr, evaluate=False), sp.cos(expr, evaluate=False), evaluate=False)
        value = np.sin(value) + np.cos(value)
    return expr, value
