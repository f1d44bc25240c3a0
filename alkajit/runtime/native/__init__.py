"""Native code in this process: the JIT loader, and the helpers written in LLVM IR."""
