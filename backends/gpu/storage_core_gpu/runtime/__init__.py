"""A backend on `cupy.cuda`, which drives CUDA or ROCm. A plugin adds a subclass of `Device`."""
