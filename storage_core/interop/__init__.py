"""Exchange with other libraries: NumPy, the buffer protocol, DLPack and the CUDA array interface.

Memory comes in through `sources` and `admission`, and goes out through `exportable`.
"""
