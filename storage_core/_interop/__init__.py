"""Exchange with other libraries: NumPy, the buffer protocol, DLPack and the CUDA array interface.

Memory comes in through `data`, is checked by `external`, and goes out through `exportable`.
"""
