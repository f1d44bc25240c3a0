"""Generates SIMD kernels for the CPU."""
