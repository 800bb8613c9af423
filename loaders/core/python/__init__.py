"""Sources whose samples come from the user's Python code, one at a time."""
