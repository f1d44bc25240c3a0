"""Inline implementations of elementary functions, used where they beat the libraries."""
