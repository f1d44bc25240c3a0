"""What identifies a kernel's functions in generated code, for the steps that rewrite it after LLVM."""

HELPER_PREFIX = "own_"  # starts the name of each helper function
PART_PREFIX = "part_"  # starts the name of each part
ARGUMENT_MARK = "// kernel parameter"  # ends a GPU part's load from the argument buffer, by a generic address
