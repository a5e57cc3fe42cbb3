"""Compiling and its cache, devices, precision, and code that runs on NumPy or JAX values."""
