"""Checks on models in which a row may enter the terms of other rows."""
