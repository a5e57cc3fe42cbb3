"""Parameters, data frames, ids and streams, as checked arrays."""
