"""Sources that are made of other sources, by working on sample numbers or whole batches."""
