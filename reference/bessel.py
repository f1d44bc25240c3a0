import functools

import mpmath as mp
import numpy as np
import sympy as sp

from .case import INF, NAN, Case, a, between, n, sized, whole, x

_PATIENT = {"maxprec": 10**5, "maxterms": 10**6}
_TINY, _HUGE, _USUAL = sized(1e-300, 1), sized(20, 1e300), between(0, 20)
_THIRD = sp.Rational(1, 3)


def _j(order, x):
    if order < 0 and mp.isint(order):  # mpmath's series would cancel
        return (-1) ** int(order) * _j(-order, x)
    return mp.besselj(order, x, **_PATIENT)


def _i(order, x):
    return mp.besseli(abs(order) if mp.isint(order) else order, x, **_PATIENT)


def _reflected(first, order, x, combine):
    """mpmath's own bessely and besselk are slow at whole orders, and give up at large ones."""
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


def _near_whole(*where):
    return whole(-12, 12)(*where) / 2 + sized(1e-15, 0.1)(*where) * (2 * whole(0, 1)(*where) - 1)


def _of_any_order(function, exact, domain, edges, peer=None):
    regions = [
        [between(0, 10), _USUAL],
        [between(-45, 45), between(0, 60)],
        [between(-3, 3), _TINY],
        [_near_whole, sized(1e-3, 30)],
        [between(-60, 60), sized(2e3, 1e300)],
        _in_ratio(between(-200, 200), sized(0.02, 3)),
        _in_ratio(sized(16, 300), between(0.6, 1.5)),
    ]
    return Case(function(a, x), exact, domain, regions, edges, peer)


def _of_whole_order(function, exact, domain, edges, peer=None):
    regions = [[whole(0, 10), _USUAL], [whole(-50, 50), between(-20, 70)], [whole(-3, 3), _TINY]]
    return Case(function(n, x), exact, domain, regions, edges, peer, counts=[n])


def _of_fixed_order(function, exact, order, domain, edges, peer):
    regions = [[_USUAL], [between(-60, 60)], [_TINY], [_HUGE]]
    return Case(function(order, x), functools.partial(_at, exact, order), domain, regions, edges, peer)


def _at(exact, order, x):
    return exact(mp.mpmathify(order), x)


def _entry(name, *orders):
    return lambda special, *rest: getattr(special, name)(*orders, *rest)


def _counted(name):
    """The peer's entry takes integers."""
    return lambda special, n, x: getattr(special, name)(n.astype(np.int32), x)


def _airy(function, exact, derivative, at_ends, place):
    return Case(
        function(x),
        lambda x: exact(x, derivative=derivative),
        "x ≥ -1e22 (-1e10 in float32)",
        [[between(-10, 10)], [between(-4, 8)], [_TINY], [sized(-10, -1e6)], [between(7, 110)]],
        edges=[(-INF, at_ends[0]), (INF, at_ends[1]), (1e30, at_ends[1]), (0, float(exact(0, derivative)))],
        peer=lambda special, x: special.airy(x)[place],
    )


_ALL, _RIGHT, _RIGHT_OR_WHOLE = "all x", "x ≥ 0", "x ≥ 0, or all x if the order is whole"
_PHASE = "; perhaps NaN if the order and x both pass 1e17 (float32: 1e8)"
_COUNTABLE = "the order's size below 2^52 (2^23 in float32)"
_J_ENDS = [(INF, 0), (-INF, 0)]
_Y_ENDS = [(0, -INF), (INF, 0), (-INF, NAN)]
_K_ENDS = [(0, INF), (INF, 0), (-INF, NAN)]

CASES = [
    _of_fixed_order(sp.besselj, _j, 0, _ALL, [(0, 1), *_J_ENDS], _entry("j0")),
    _of_fixed_order(sp.besselj, _j, 1, _ALL, [(0, 0), *_J_ENDS], _entry("j1")),
    _of_fixed_order(sp.besselj, _j, 3, _ALL, [(0, 0), *_J_ENDS], _entry("jv", 3)),
    _of_fixed_order(sp.besselj, _j, -_THIRD, _RIGHT, [(0, INF), (INF, 0)], _entry("jv", -1 / 3)),
    _of_whole_order(sp.besselj, _j, _ALL, [(0, 0, 1), (-3, 0, 0), (3, -INF, 0)], _entry("jv")),
    _of_any_order(
        sp.besselj,
        _j,
        _RIGHT_OR_WHOLE + _PHASE,
        [
            (0.5, 0, 0),
            (-1.5, 0, -INF),
            (50.5, INF, 0),
            (INF, 1, 0),
            (-INF, 1, NAN),
            (0.5, -1, NAN),
            (1e30, 1, 0),
        ],
        _entry("jv"),
    ),
    _of_fixed_order(sp.bessely, _y, 0, _RIGHT, _Y_ENDS, _entry("y0")),
    _of_fixed_order(sp.bessely, _y, 1, _RIGHT, _Y_ENDS, _entry("y1")),
    _of_fixed_order(sp.bessely, _y, 3, _RIGHT, _Y_ENDS, _entry("yn", 3)),
    _of_whole_order(sp.bessely, _y, _RIGHT, [(9, 0, -INF), (-9, 0, INF), (9, INF, 0)], _counted("yn")),
    _of_any_order(
        sp.bessely,
        _y,
        _RIGHT + _PHASE,
        [(0.5, 0, -INF), (-0.5, 0, 0), (0.5, INF, 0), (INF, 1, -INF), (0.5, -1, NAN), (1e30, 1, -INF)],
        _entry("yv"),
    ),
    _of_fixed_order(sp.besseli, _i, 0, _ALL, [(0, 1), (INF, INF), (-INF, INF)], _entry("i0")),
    _of_fixed_order(sp.besseli, _i, 1, _ALL, [(0, 0), (INF, INF), (-INF, -INF)], _entry("i1")),
    _of_fixed_order(sp.besseli, _i, 3, _ALL, [(0, 0), (INF, INF), (-INF, -INF)], _entry("iv", 3)),
    _of_whole_order(sp.besseli, _i, _ALL, [(0, 0, 1), (-3, 0, 0), (-3, -INF, -INF)], _entry("iv")),
    _of_any_order(
        sp.besseli,
        _i,
        _RIGHT_OR_WHOLE,
        [(0.5, 0, 0), (-1.5, 0, -INF), (-1.5, INF, INF), (INF, 1, 0), (INF, INF, NAN), (0.5, -1, NAN)],
        _entry("iv"),
    ),
    _of_fixed_order(sp.besselk, _k, 0, _RIGHT, _K_ENDS, _entry("k0")),
    _of_fixed_order(sp.besselk, _k, 1, _RIGHT, _K_ENDS, _entry("k1")),
    _of_fixed_order(sp.besselk, _k, 3, _RIGHT, _K_ENDS, _entry("kn", 3)),
    _of_whole_order(sp.besselk, _k, _RIGHT, [(-9, 0, INF), (9, INF, 0)], _counted("kn")),
    _of_any_order(
        sp.besselk, _k, _RIGHT, [(0.5, 0, INF), (0.5, INF, 0), (-INF, 1, INF), (0.5, -1, NAN)], _entry("kv")
    ),
    _of_fixed_order(sp.jn, _jn, 0, _ALL, [(0, 1), *_J_ENDS], _entry("spherical_jn", 0)),
    _of_fixed_order(sp.jn, _jn, 3, _ALL, [(0, 0), *_J_ENDS], _entry("spherical_jn", 3)),
    _of_whole_order(
        sp.jn,
        _jn,
        f"all x; {_COUNTABLE}",
        [(2**52, 1, NAN), (0, 0, 1), (2, 0, 0), (-1, 0, INF)],
        _counted("spherical_jn"),
    ),
    _of_any_order(
        sp.jn, _jn, f"{_RIGHT_OR_WHOLE}; {_COUNTABLE}", [(-0.25, 0, INF), (0.25, 0, 0), (0.25, -1, NAN)]
    ),
    _of_fixed_order(sp.yn, _yn, 3, _ALL, [(0, -INF), *_J_ENDS], _entry("spherical_yn", 3)),
    _of_whole_order(
        sp.yn, _yn, f"all x; {_COUNTABLE}", [(0, 0, -INF), (-1, 0, 1), (-2, 0, 0)], _counted("spherical_yn")
    ),
    *(
        Case(
            function(a, x),
            _hankel(_j, _y, sign),
            "x ≠ 0",
            [[between(0, 10), _USUAL], [between(-20, 20), between(-30, 30)]],
            edges=[(1, INF, 0)],
            peer=_entry(function.__name__),
            is_complex=True,
        )
        for function, sign in [(sp.hankel1, 1), (sp.hankel2, -1)]
    ),
    *(
        Case(
            function(n, x),
            _hankel(_jn, _yn, sign),
            "x > 0, or x ≠ 0 if the order is whole",
            [[whole(-12, 12), between(-20, 20)]],
            edges=[(1, INF, 0)],
            counts=[n],
            is_complex=True,
        )
        for function, sign in [(sp.hn1, 1), (sp.hn2, -1)]
    ),
    _airy(sp.airyai, mp.airyai, 0, (0, 0), 0),
    _airy(sp.airyaiprime, mp.airyai, 1, (NAN, 0), 1),
    _airy(sp.airybi, mp.airybi, 0, (0, INF), 2),
    _airy(sp.airybiprime, mp.airybi, 1, (NAN, INF), 3),
]
