"""Run passes over a pipeline: epochs, prefetching, statistics and the saved state."""
