"""Fits, their covariances, intervals and tests."""
