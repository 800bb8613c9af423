"""The `augment` step, and how it shows images, masks and clips to a function."""
