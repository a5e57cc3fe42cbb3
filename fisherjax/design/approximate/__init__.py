"""Designs whose points have any weights."""
