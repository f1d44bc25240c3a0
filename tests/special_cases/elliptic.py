import mpmath as mp
import sympy as sp

from .case import INF, NAN, Case, between, m, near, sized

CASES = [
    Case(
        sp.elliptic_k(m),
        mp.ellipk,
        "m ≤ 1",
        [
            [between(-2, 1)],
            [sized(1e-300, 1)],
            [sized(-1e-300, -1e300)],
            [near(1, -1e-15, -1)],
            [between(1, 9)],
        ],
        edges=[(1, INF), (-INF, 0), (INF, NAN)],
        peer=lambda special, m: special.ellipk(m),
    ),
]
