"""Converts a formula to plain data and back, for pickles and for Dask."""
