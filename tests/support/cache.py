"""Fills the kernel cache, and lists what it holds."""

import sys

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import alkajit
from tests.support import x

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
A = np.linspace(1, 2, 12)


def evaluate(device, number=2):
    f = alkajit.lambdify(x, sp.sin(x) + number * x, device=device)
    for _ in range(2):
        assert_allclose(f(A), np.sin(A) + number * A, rtol=1e-14)


def entries(folder):
    return sorted(folder.glob("*.kernel"))
