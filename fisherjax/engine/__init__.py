"""Tracing a log-likelihood, finding its structure, and folding its derivatives over data."""
