"""Compiles LLVM IR to PTX, and PTX to machine code."""
