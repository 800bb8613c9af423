"""Cut samples from stored arrays, whichever file format holds them."""
