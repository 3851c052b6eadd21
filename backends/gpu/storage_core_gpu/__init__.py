"""The code that the CUDA, ROCm and OpenCL plugins share. It has no public API."""
