"""The cuts of a likelihood: at its linear predictors, where it meets y, and around a scan."""
