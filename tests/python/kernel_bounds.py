"""The largest relative L2 error that a kernel may add, by the type of its result."""

KERNEL_BOUNDS = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
