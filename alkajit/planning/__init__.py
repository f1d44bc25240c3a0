"""From a call's dtypes, shapes and strides to compiled kernels and bound launches."""
