"""From the arguments of `fit` to a verified maximum."""
