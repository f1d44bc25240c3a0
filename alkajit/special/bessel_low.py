"""J, Y, I and K of orders 0 and 1: a polynomial fit near 0 (DLMF 10.8, 10.31), and one in 1/x beyond."""

import functools
import math

from alkajit.ir import Op, Term
from .bessel_moderate import SCALED_K_FROM, scaled_k
from .toolkit import fitted, high_and_low, mul_add, precision_of, with_sign_of

FAR = 10  # where J, Y and I change from one fit to the other
_SURELY_OVERFLOWS = 1000
SQUARED_ZEROS = [  # the first three of J0 and of J1
    [
        "5.783185962946784521175995758455807",
        "30.47126234366208639907816317502276",
        "74.88700679069518344488904131013681",
    ],
    [
        "14.68197064212389325721977776863011",
        "49.21845632169460367026708284638814",
        "103.4994538951365803322236325356131",
    ],
]


def j(order: int, x: Term) -> Term:
    far = _hankel_form(order, abs(x), order)
    return (abs(x) < FAR).choose(_near_j(order, x), with_sign_of(x, far) if order else far)


def y(order: int, x: Term) -> Term:
    regular = fitted(f"bessel.y{order}", x * x)
    singular = x.apply(Op.LOG) * _near_j(order, x) * (2 / math.pi)
    near = (mul_add(x, regular, singular) - (2 / math.pi) / x) if order else singular + regular
    return (x < FAR).choose(x.equals(0).choose(-math.inf, near), _hankel_form(order, x, order + 1))


def i(order: int, x: Term) -> Term:
    abs_x = abs(x).apply(Op.MIN, _SURELY_OVERFLOWS)
    root, half = abs_x.apply(Op.RSQRT), (abs_x * 0.5).apply(Op.EXP)
    far = half * root * fitted(f"bessel.far_i{order}", root * root) * half
    near = fitted(f"bessel.i{order}", x * x)
    if order:
        near, far = near * x, with_sign_of(x, far)
    return (abs_x < FAR).choose(near, far)


def k(order: int, x: Term) -> Term:
    root = x.apply(Op.RSQRT)
    near = mul_add(x.apply(Op.LOG), fitted(f"bessel.log_k{order}", x * x), fitted(f"bessel.k{order}", x * x))
    if order:
        near = x.equals(0).choose(math.inf, mul_add(x, near, 1 / x))
    return (x < SCALED_K_FROM).choose(near, root * scaled_k(x.lift(order), root * root) * (-x).apply(Op.EXP))


def _near_j(order: int, x: Term) -> Term:
    """J(order, x) for |x| < `FAR`. Its first zeros are factored out, for relative accuracy near them."""
    value = fitted(f"bessel.j{order}", x * x)
    for digits in SQUARED_ZEROS[order]:
        high, low = high_and_low(x, digits)
        value = value * (x.apply(Op.FMA, x, -high) - low)
    return value * x if order else (x * x < precision_of(x).epsilon).choose(1, value)


def _hankel_form(order: int, x: Term, quarter_turns: int) -> Term:
    """Hankel's form Re((P + iQ) exp(i(x - pi/4 - quarter_turns pi/2))) sqrt(2/(pi x)) (DLMF 10.17.3)."""
    root, angle = x.apply(Op.RSQRT), x.apply(Op.MIN, precision_of(x).largest)
    inverse, sine, cosine = root * root, angle.apply(Op.SIN), angle.apply(Op.COS)
    p, q = (fitted(f"bessel.far_{name}{order}", inverse * inverse) for name in "pq")
    real, imaginary = sine + cosine, sine - cosine
    for _ in range(quarter_turns):
        real, imaginary = imaginary, -real
    return root * mul_add(p, real, -(q * inverse * imaginary))


j0, j1, y0, y1, i0, i1, k0, k1 = (functools.partial(f, order) for f in (j, y, i, k) for order in (0, 1))
