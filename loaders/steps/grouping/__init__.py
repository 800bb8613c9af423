"""Group elements into windows and padded batches."""
