"""The covariances of an estimate."""
