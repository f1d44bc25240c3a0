"""Times very large expressions from `lambdify` to the first result: `python -m benchmarks.size cpu sines`."""

import argparse
import functools
import time

import numpy as np
import sympy as sp

import alkajit

x, y = sp.symbols("x y")
add, mul, sin = (functools.partial(kind, evaluate=False) for kind in (sp.Add, sp.Mul, sp.sin))
POINT = 0.7


def deep():
    expr, value = x, POINT
    for _ in range(10_000):
        expr, value = add(sin(expr), x), np.sin(value) + POINT
    return [x], expr, value


def sines():
    k = np.arange(1, 100_001)
    return (
        [x],
        add(*(mul(sp.Rational(1, j), sin(mul(j, x))) for j in k.tolist())),
        (np.sin(k * POINT) / k).sum(),
    )


def polynomial():
    p, q = np.indices((317, 317)).reshape(2, -1)
    terms = (
        mul(sp.Rational(1, 1 + i + 2 * j), x**i, y**j) for i, j in zip(p.tolist(), q.tolist(), strict=True)
    )
    return [x, y], add(*terms), (POINT ** (p + q) / (1 + p + 2 * q)).sum()


def arguments():
    symbols = sp.symbols("p:5000")
    return symbols, add(*(mul(k, symbol) for k, symbol in enumerate(symbols))), POINT * sum(range(5000))


CASES = {build.__name__: build for build in (deep, sines, polynomial, arguments)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.size", description=__doc__)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("case", choices=CASES)
    options = parser.parse_args()
    args, expr, expected = CASES[options.case]()
    start = time.perf_counter()
    got = alkajit.lambdify(args, expr, device=options.device)(*np.full((len(args), 2), POINT))
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(got, expected, rtol=1e-11)
    print(f"{options.case} on {options.device}: {seconds:.1f} s")
