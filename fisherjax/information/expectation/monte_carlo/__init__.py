"""Expectations over draws from a sampler."""
