"""What the commands need to know about Zarr stores."""
