"""Evaluates polynomials whose terms cancel, such as `legendre(50, x)`, as products over their roots."""
