"""Fits for the exponential, oscillating and error integrals."""

from mpmath import mp

from alkajit.special import error_functions as error
from alkajit.special import exponential_integrals as exponential
from alkajit.special import oscillating_integrals as oscillating
from alkajit.special.zeros import RADIUS
from . import Fit


def _near_zero(function, zero):
    radius = float(zero) * RADIUS
    return Fit(lambda distance: function(mp.mpf(zero) + distance) / distance, -radius, radius)


def _of_power(function, power, low, high, **more):
    """A fit in x**power, for x between `low` and `high`."""
    ends = sorted(end**power for end in (low, high))
    return Fit(lambda t: function(t ** (mp.one / power)), *ends, **more)


def _shifted(function, power, low, shift):
    """A fit of function(x) / t**power in t = 1 / (x + shift), for x >= `low`."""
    return Fit(lambda t: function(1 / t - shift) / t**power, 0, 1 / (low + shift))


def _entire(function, power):
    return lambda x: (function(x) - mp.euler - mp.log(x)) / x**power


def _scaled_ei(x):
    return mp.ei(x) * mp.exp(-x) * x


def _scaled_erfi(x):
    return mp.erfi(x) * mp.exp(-x * x) * x


def _auxiliary(x):
    """g + i f, the auxiliary functions of Si and Ci."""
    return mp.e1(-1j * x) * mp.expj(-x)


def _fresnel_auxiliary(x):
    """g + i f, the auxiliary functions of the Fresnel integrals."""
    z = mp.sqrt(mp.pi) / 2 * (1 - 1j) * x
    return (1 + 1j) / 2 * mp.exp(z * z) * mp.erfc(z)


def _inverse_ratio(w):
    value = mp.sqrt(-mp.expm1(-w))
    goal = -w - mp.log1p(value)  # the logarithm of 1 - value
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) - goal, mp.sqrt(w)) / value


def _scaled_inverse(w):
    return _inverse_ratio(w) / mp.sqrt(w)


_INVERSE_MIDDLE, _INVERSE_FAR = error.INVERSE_MIDDLE_FROM, error.INVERSE_FAR_FROM
_EI_TO, _EI_FAR = exponential.EI_SERIES_TO, exponential.EI_FAR_FROM
_SI_TO, _FRESNEL_TO = oscillating.SERIES_TO, oscillating.FRESNEL_SERIES_TO
_ERFI_TO, _ERFI_FAR = error.ERFI_SERIES_TO, error.ERFI_FAR_FROM

FITS = {
    "e1 near": Fit(lambda x: mp.e1(x) + mp.log(x), 0, 1, is_absolute=True, roundings=0.25),
    "e1 far": _shifted(lambda x: mp.e1(x) * mp.exp(x), 1, 1, exponential.E1_SHIFT),
    "ei near": Fit(_entire(mp.ei, 1), 0, _EI_TO, center=0),
    "ei middle": _of_power(_scaled_ei, -1, _EI_TO, _EI_FAR),
    "ei far": Fit(lambda t: _scaled_ei(1 / t), 0, 1 / _EI_FAR),
    "ei zero": _near_zero(mp.ei, exponential.EI_ZERO),
    "li zero": _near_zero(mp.li, exponential.LI_ZERO),
    "offset li zero": _near_zero(lambda x: mp.li(x, offset=True), "2"),
    "shi": _of_power(lambda x: mp.shi(x) / x, 2, 0, _EI_TO, center=0),
    "chi": _of_power(_entire(mp.chi, 2), 2, 0, _EI_TO, center=0),
    "chi zero": _near_zero(mp.chi, exponential.CHI_ZERO),
    "si": _of_power(lambda x: mp.si(x) / x, 2, 0, _SI_TO, center=0),
    "ci": _of_power(_entire(mp.ci, 2), 2, 0, _SI_TO),
    **{f"ci zero {number}": _near_zero(mp.ci, zero) for number, zero in enumerate(oscillating.CI_ZEROS)},
    "f": _shifted(lambda x: _auxiliary(x).imag, 1, _SI_TO, oscillating.SHIFT),
    "g": _shifted(lambda x: _auxiliary(x).real, 2, _SI_TO, oscillating.SHIFT),
    "fresnel s": _of_power(lambda x: mp.fresnels(x) / x**3, 4, 0, _FRESNEL_TO),
    "fresnel c": _of_power(lambda x: mp.fresnelc(x) / x, 4, 0, _FRESNEL_TO),
    "fresnel f": _of_power(lambda x: _fresnel_auxiliary(x).imag * x, -2, _FRESNEL_TO, mp.inf, roundings=4),
    "fresnel g": _of_power(
        lambda x: _fresnel_auxiliary(x).real * x**3, -2, _FRESNEL_TO, mp.inf, roundings=32
    ),
    "erfi near": _of_power(lambda x: mp.erfi(x) / x, 2, 0, _ERFI_TO, center=0),
    "erfi middle": _of_power(_scaled_erfi, -2, _ERFI_TO, _ERFI_FAR),
    "erfi far": _of_power(_scaled_erfi, -2, _ERFI_FAR, mp.inf),
    "inverse near": Fit(_inverse_ratio, 0, _INVERSE_MIDDLE),
    "inverse middle": _of_power(_scaled_inverse, -0.5, _INVERSE_MIDDLE, _INVERSE_FAR),
    "inverse far": _of_power(_scaled_inverse, -0.5, _INVERSE_FAR, 745),
    "atanh": _of_power(lambda x: 2 * (mp.atanh(x) - x) / x**3, 2, 0, 1 / 3, center=0),
}
