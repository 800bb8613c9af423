"""Read a sparse matrix, or another dataset that is stored in parts, as if it were dense."""
