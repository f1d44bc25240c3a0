"""Binds a plan to a target: its kernels, with all that does not change between calls filled in."""
