"""Scores and information matrices."""
