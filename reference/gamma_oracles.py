"""Oracles for the gamma and zeta functions, where mpmath's own are slow or wrong."""

import mpmath as mp


def with_exact_sums(function):
    """Run `function` with enough bits that the sum of two arguments, or of one and 1, is exact."""

    def wrapped(*values):
        with mp.extraprec(2 * max(abs(mp.mag(value or 1)) for value in values) + 60):
            return function(*values)

    return wrapped


def gammas(numer, denom):
    """The product of gamma over `numer`, divided by that over `denom`. NaN if poles do not cancel."""
    value = mp.gammaprod(numer, denom)
    return value if mp.isfinite(value) else mp.nan


@with_exact_sums
def binomial(x, y):
    return 0 if y < 0 and mp.isint(y) else gammas([x + 1], [y + 1, x - y + 1])


def hurwitz(s, a):
    """zeta(s, a) by Euler-Maclaurin. mpmath's has an absolute tolerance, and is slow for very negative a."""
    if mp.im(a) == 0 and mp.re(a) < 0 and not mp.isint(s):
        return mp.nan
    with mp.extraprec(40 + 6 * int(max(-s, 0))):
        count = int(max(0, 24 + abs(s) - mp.re(a)))
        end = a + count
        total = mp.fsum((a + k) ** -s for k in range(count)) + end**-s * (end / (s - 1) + 0.5)
        term = s * end ** (-s - 1) / 2
        for j in range(2, 50 + int(max(-s, 0)), 2):
            total += mp.bernoulli(j) * term
            term *= (s + j - 1) * (s + j) / (end * end * (j + 1) * (j + 2))
        return total


def digamma(x):
    return mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)


def polygamma(n, x):
    return (-1) ** (n + 1) * mp.factorial(n) * hurwitz(n + 1, x) if n else digamma(x)


def harmonic(x, s):
    with mp.extraprec(80):
        return hurwitz(s, mp.mpf(1)) - hurwitz(s, x + 1) if abs(x) > 1e-20 else x * s * mp.zeta(s + 1)


def eta(s, a):
    with mp.extraprec(max(0, mp.mag(a))):
        return (hurwitz(s, a / 2) - hurwitz(s, (a + 1) / 2)) / 2**s


def polylog(s, z):
    """Li_s(z) by its series, or by Jonquière's formula with s shifted slightly to avoid its poles."""
    if z > 1 and not (s <= 0 and mp.isint(s)):
        return mp.nan
    with mp.extraprec(130 + int(abs(s))):
        if abs(z) < 0.1:
            return mp.fsum(z**k / mp.mpf(k) ** s for k in range(1, 50 + 2 * int(max(-s, 0))))
        if s < 0 and mp.isint(s) and abs(z) > 10:
            return (-1) ** (1 - s) * polylog(s, 1 / z)
        s += mp.ldexp(1, -130) if s >= 0 else 0
        turns = mp.log(-z) / (2j * mp.pi)
        halves = (mp.expjpi(sign * (1 - s) / 2) * hurwitz(1 - s, 0.5 + sign * turns) for sign in (1, -1))
        return (mp.gamma(1 - s) * (2 * mp.pi) ** (s - 1) * sum(halves)).real
