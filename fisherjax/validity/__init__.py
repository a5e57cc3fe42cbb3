"""Whether a Fisher matrix can be trusted."""
