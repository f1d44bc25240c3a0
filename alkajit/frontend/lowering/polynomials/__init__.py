"""Evaluates the polynomials whose terms cancel, as those of `legendre(50, x)` do, from their roots."""
