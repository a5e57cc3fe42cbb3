"""The information without a sum, where the score is affine in y."""
