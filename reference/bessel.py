"""Cases for the Bessel, Hankel and Airy functions."""

import functools

import mpmath as mp
import numpy as np
import sympy as sp

from .case import INF, NAN, Case, a, integers, log_uniform, n, uniform, x

_HIGH_LIMITS = {"maxprec": 10**5, "maxterms": 10**6}
_TINY, _HUGE, _USUAL = log_uniform(1e-300, 1), log_uniform(20, 1e300), uniform(0, 20)
_THIRD = sp.Rational(1, 3)


def _j(order, x):
    if order < 0 and mp.isint(order):  # mpmath's series would cancel
        return (-1) ** int(order) * _j(-order, x)
    return mp.besselj(order, x, **_HIGH_LIMITS)


def _i(order, x):
    return mp.besseli(abs(order) if mp.isint(order) else order, x, **_HIGH_LIMITS)


def _reflected(first, order, x, combine):
    """Y or K from the first kind at ±order. mpmath's are slow at integer orders, and fail at large ones."""
    with mp.extraprec(130):
        order += mp.ldexp(1, -125) if mp.isint(order) else 0
        return combine(first(order, x), first(-order, x), mp.cospi(order)) / mp.sinpi(order)


def _y(order, x):
    if order < 0 and mp.isint(order):
        return (-1) ** int(order) * _y(-order, x)
    return _reflected(_j, order, x, lambda plus, minus, cosine: cosine * plus - minus)


def _k(order, x):
    if x > 100 + order**2 / 8:
        return mp.besselk(order, x)
    with mp.extraprec(3 * int(abs(x))):
        return _reflected(_i, abs(order), x, lambda plus, minus, _: mp.pi / 2 * (minus - plus))


def _spherical(cylinder, parity):
    def exact(order, x):
        if x < 0:
            return (-1) ** int(order + parity) * exact(order, -x) if mp.isint(order) else mp.nan
        return mp.sqrt(mp.pi / (2 * x)) * cylinder(order + 0.5, x)

    return exact


def _hankel(first, second, sign):
    return lambda order, x: first(order, x) + sign * 1j * second(order, x)


_jn, _yn = _spherical(_j, 0), _spherical(_y, 1)


def _in_ratio(orders, ratios):
    def draw(*where):
        order = orders(*where)
        return [order, abs(order) * ratios(*where)]

    return draw


def _near_half_integer(*where):
    return integers(-12, 12)(*where) / 2 + log_uniform(1e-15, 0.1)(*where) * (2 * integers(0, 1)(*where) - 1)


def _of_any_order(function, exact, domain, edges, peer=None):
    regions = [
        [uniform(0, 10), _USUAL],
        [uniform(-45, 45), uniform(0, 60)],
        [uniform(-3, 3), _TINY],
        [_near_half_integer, log_uniform(1e-3, 30)],
        [uniform(-60, 60), log_uniform(2e3, 1e300)],
        _in_ratio(uniform(-200, 200), log_uniform(0.02, 3)),
        _in_ratio(log_uniform(16, 300), uniform(0.6, 1.5)),
    ]
    return Case(function(a, x), exact, domain, regions, edges, peer)


def _of_integer_order(function, exact, domain, edges, peer=None):
    regions = [[integers(0, 10), _USUAL], [integers(-50, 50), uniform(-20, 70)], [integers(-3, 3), _TINY]]
    return Case(function(n, x), exact, domain, regions, edges, peer, integer_args=[n])


def _of_fixed_order(function, exact, order, domain, edges, peer):
    regions = [[_USUAL], [uniform(-60, 60)], [_TINY], [_HUGE]]
    return Case(function(order, x), functools.partial(_at, exact, order), domain, regions, edges, peer)


def _at(exact, order, x):
    return exact(mp.mpmathify(order), x)


def _peer(name, *orders):
    return lambda special, *rest: getattr(special, name)(*orders, *rest)


def _integer_peer(name):
    """A peer whose order must have an integer dtype."""
    return lambda special, n, x: getattr(special, name)(n.astype(np.int32), x)


def _airy(function, exact, derivative, at_ends, place):
    return Case(
        function(x),
        lambda x: exact(x, derivative=derivative),
        "x ≥ -1e22 (-1e10 in float32)",
        [[uniform(-10, 10)], [uniform(-4, 8)], [_TINY], [log_uniform(-10, -1e6)], [uniform(7, 110)]],
        edges=[(-INF, at_ends[0]), (INF, at_ends[1]), (1e30, at_ends[1]), (0, float(exact(0, derivative)))],
        peer=lambda special, x: special.airy(x)[place],
    )


_ALL, _RIGHT, _RIGHT_OR_INTEGER = "all x", "x ≥ 0", "x ≥ 0, or all x if the order is an integer"
_PHASE = "; perhaps NaN if the order and x both pass 1e17 (float32: 1e8)"
_EXACT_ORDER = "the order's size below 2^52 (2^23 in float32)"
_J_ENDS = [(INF, 0), (-INF, 0)]
_Y_ENDS = [(0, -INF), (INF, 0), (-INF, NAN)]
_K_ENDS = [(0, INF), (INF, 0), (-INF, NAN)]

CASES = [
    _of_fixed_order(sp.besselj, _j, 0, _ALL, [(0, 1), *_J_ENDS], _peer("j0")),
    _of_fixed_order(sp.besselj, _j, 1, _ALL, [(0, 0), *_J_ENDS], _peer("j1")),
    _of_fixed_order(sp.besselj, _j, 3, _ALL, [(0, 0), *_J_ENDS], _peer("jv", 3)),
    _of_fixed_order(sp.besselj, _j, -_THIRD, _RIGHT, [(0, INF), (INF, 0)], _peer("jv", -1 / 3)),
    _of_integer_order(sp.besselj, _j, _ALL, [(0, 0, 1), (-3, 0, 0), (3, -INF, 0)], _peer("jv")),
    _of_any_order(
        sp.besselj,
        _j,
        _RIGHT_OR_INTEGER + _PHASE,
        [
            (0.5, 0, 0),
            (-1.5, 0, -INF),
            (50.5, INF, 0),
            (INF, 1, 0),
            (-INF, 1, NAN),
            (0.5, -1, NAN),
            (1e30, 1, 0),
        ],
        _peer("jv"),
    ),
    _of_fixed_order(sp.bessely, _y, 0, _RIGHT, _Y_ENDS, _peer("y0")),
    _of_fixed_order(sp.bessely, _y, 1, _RIGHT, _Y_ENDS, _peer("y1")),
    _of_fixed_order(sp.bessely, _y, 3, _RIGHT, _Y_ENDS, _peer("yn", 3)),
    _of_integer_order(sp.bessely, _y, _RIGHT, [(9, 0, -INF), (-9, 0, INF), (9, INF, 0)], _integer_peer("yn")),
    _of_any_order(
        sp.bessely,
        _y,
        _RIGHT + _PHASE,
        [(0.5, 0, -INF), (-0.5, 0, 0), (0.5, INF, 0), (INF, 1, -INF), (0.5, -1, NAN), (1e30, 1, -INF)],
        _peer("yv"),
    ),
    _of_fixed_order(sp.besseli, _i, 0, _ALL, [(0, 1), (INF, INF), (-INF, INF)], _peer("i0")),
    _of_fixed_order(sp.besseli, _i, 1, _ALL, [(0, 0), (INF, INF), (-INF, -INF)], _peer("i1")),
    _of_fixed_order(sp.besseli, _i, 3, _ALL, [(0, 0), (INF, INF), (-INF, -INF)], _peer("iv", 3)),
    _of_integer_order(sp.besseli, _i, _ALL, [(0, 0, 1), (-3, 0, 0), (-3, -INF, -INF)], _peer("iv")),
    _of_any_order(
        sp.besseli,
        _i,
        _RIGHT_OR_INTEGER,
        [(0.5, 0, 0), (-1.5, 0, -INF), (-1.5, INF, INF), (INF, 1, 0), (INF, INF, NAN), (0.5, -1, NAN)],
        _peer("iv"),
    ),
    _of_fixed_order(sp.besselk, _k, 0, _RIGHT, _K_ENDS, _peer("k0")),
    _of_fixed_order(sp.besselk, _k, 1, _RIGHT, _K_ENDS, _peer("k1")),
    _of_fixed_order(sp.besselk, _k, 3, _RIGHT, _K_ENDS, _peer("kn", 3)),
    _of_integer_order(sp.besselk, _k, _RIGHT, [(-9, 0, INF), (9, INF, 0)], _integer_peer("kn")),
    _of_any_order(
        sp.besselk, _k, _RIGHT, [(0.5, 0, INF), (0.5, INF, 0), (-INF, 1, INF), (0.5, -1, NAN)], _peer("kv")
    ),
    _of_fixed_order(sp.jn, _jn, 0, _ALL, [(0, 1), *_J_ENDS], _peer("spherical_jn", 0)),
    _of_fixed_order(sp.jn, _jn, 3, _ALL, [(0, 0), *_J_ENDS], _peer("spherical_jn", 3)),
    _of_integer_order(
        sp.jn,
        _jn,
        f"all x; {_EXACT_ORDER}",
        [(2**52, 1, NAN), (0, 0, 1), (2, 0, 0), (-1, 0, INF)],
        _integer_peer("spherical_jn"),
    ),
    _of_any_order(
        sp.jn, _jn, f"{_RIGHT_OR_INTEGER}; {_EXACT_ORDER}", [(-0.25, 0, INF), (0.25, 0, 0), (0.25, -1, NAN)]
    ),
    _of_fixed_order(sp.yn, _yn, 3, _ALL, [(0, -INF), *_J_ENDS], _peer("spherical_yn", 3)),
    _of_integer_order(
        sp.yn,
        _yn,
        f"all x; {_EXACT_ORDER}",
        [(0, 0, -INF), (-1, 0, 1), (-2, 0, 0)],
        _integer_peer("spherical_yn"),
    ),
    *(
        Case(
            function(a, x),
            _hankel(_j, _y, sign),
            "x ≠ 0",
            [[uniform(0, 10), _USUAL], [uniform(-20, 20), uniform(-30, 30)]],
            edges=[(1, INF, 0)],
            peer=_peer(function.__name__),
            is_complex=True,
        )
        for function, sign in [(sp.hankel1, 1), (sp.hankel2, -1)]
    ),
    *(
        Case(
            function(n, x),
            _hankel(_jn, _yn, sign),
            "x > 0, or x ≠ 0 if the order is an integer",
            [[integers(-12, 12), uniform(-20, 20)]],
            edges=[(1, INF, 0)],
            integer_args=[n],
            is_complex=True,
        )
        for function, sign in [(sp.hn1, 1), (sp.hn2, -1)]
    ),
    _airy(sp.airyai, mp.airyai, 0, (0, 0), 0),
    _airy(sp.airyaiprime, mp.airyai, 1, (NAN, 0), 1),
    _airy(sp.airybi, mp.airybi, 0, (0, INF), 2),
    _airy(sp.airybiprime, mp.airybi, 1, (NAN, INF), 3),
]
