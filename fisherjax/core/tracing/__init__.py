"""A user's function as a `Program`, and what can be told about it without running it."""
