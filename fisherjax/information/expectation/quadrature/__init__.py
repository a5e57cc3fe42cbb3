"""Expectations by integrating or summing over a support."""
