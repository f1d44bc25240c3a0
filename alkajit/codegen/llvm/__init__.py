"""Writes and compiles LLVM IR. Nothing here knows the IR of alkajit."""
