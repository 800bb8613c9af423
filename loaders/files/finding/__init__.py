"""Lists files, and tells data from its copies. `find.py` is the way in."""
