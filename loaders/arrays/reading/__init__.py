"""Read the entries of a key for a batch of samples."""
