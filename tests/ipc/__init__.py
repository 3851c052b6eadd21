"""Pickle, shared memory, fork and Dask."""
