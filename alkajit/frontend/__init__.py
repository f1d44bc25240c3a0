"""Translates SymPy expressions and text to IR, and IR back to SymPy."""
