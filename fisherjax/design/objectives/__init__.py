"""A criterion as the concave function that a search maximises."""
