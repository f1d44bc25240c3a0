"""Generates GPU kernels as LLVM IR."""
