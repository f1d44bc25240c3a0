"""Emits the look-ups whose indices are of kind INDEX: those outside loops, as in a stencil."""
