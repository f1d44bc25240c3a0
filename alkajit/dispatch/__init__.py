"""Runs one call, from its values to its results."""
