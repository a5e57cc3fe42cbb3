"""Conditions on a whole design, and moves that keep to them."""
