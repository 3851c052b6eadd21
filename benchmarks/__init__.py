"""Benchmarks against the peers, through the public API. Each module has `run(report)`."""
