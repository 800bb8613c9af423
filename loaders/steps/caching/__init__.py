"""Keep a dataset's elements in memory or on disk."""
