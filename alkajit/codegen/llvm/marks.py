"""What identifies a kernel's parts in generated code, for the steps that rewrite it after LLVM."""

PART_PREFIX = "part_"  # starts the name of each part
ARGUMENT_MARK = "// kernel parameter"  # ends a GPU part's load from the argument buffer, by a generic address
