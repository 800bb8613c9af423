"""NumPy's files, headerless files, and arrays that are in memory."""
