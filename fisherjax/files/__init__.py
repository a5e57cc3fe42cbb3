"""Fisher matrices on disk."""
