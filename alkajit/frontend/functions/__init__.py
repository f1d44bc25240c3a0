"""Real and complex arithmetic and functions on `Term`s, shared by the SymPy and text frontends."""
