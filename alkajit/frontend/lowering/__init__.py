"""Lowers SymPy expressions to IR: one walk, and a table of rules for each kind of node."""
