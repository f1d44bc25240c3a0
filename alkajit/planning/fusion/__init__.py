"""Fuses consecutive recorded calls of one shape into one kernel, which leaves the same bits in all arrays."""
