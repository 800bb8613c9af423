"""Read TFRecord files that have no random access, from their starts."""
