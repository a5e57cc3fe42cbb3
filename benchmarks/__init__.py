"""Timings against hand-written JAX. Run `python -m benchmarks`."""
