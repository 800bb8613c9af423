"""What the commands need to know about HDF5."""
