"""A small inference engine on OpenCL. Read kernels.py, cache.py, model.py and chat.py, in order."""
