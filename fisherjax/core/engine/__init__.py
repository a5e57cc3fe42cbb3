"""Passes of a likelihood over its rows, and the fold that runs them."""
