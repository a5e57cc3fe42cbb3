"""Rewrites of a `Program` that correct JAX's derivatives, and check its indices."""
