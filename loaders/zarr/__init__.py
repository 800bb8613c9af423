"""Zarr stores of versions 2 and 3: their keys, metadata, chunk files and shards."""
