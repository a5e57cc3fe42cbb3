"""Ways to state a model."""
