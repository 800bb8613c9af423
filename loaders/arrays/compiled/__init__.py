"""The compiled read loop, and the planning of its work. The NumPy path is in `storage`."""
