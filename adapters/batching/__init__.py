"""Reshape finished batches: `last_batch`, `even` and `channels_first`."""
