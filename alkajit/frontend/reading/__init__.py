"""Checks and normalises what `lambdify` was given, before any of it is lowered."""
