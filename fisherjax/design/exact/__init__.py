"""Designs of whole runs."""
