"""Write dicts of arrays as TFRecord files."""
