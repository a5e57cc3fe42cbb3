"""The two cuts of a likelihood: at its linear predictors, and where it meets y."""
