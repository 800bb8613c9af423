"""Compare what the datasets of a key mean in all files, and deliver them in common terms."""
