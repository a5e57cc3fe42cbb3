"""The Fisher matrix and its linear algebra."""
