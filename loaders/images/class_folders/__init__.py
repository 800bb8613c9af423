"""Folders that have one subfolder for each class. `source.py` is the way in."""
