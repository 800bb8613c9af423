"""Read and decode the bytes of stored arrays, given their layouts."""
