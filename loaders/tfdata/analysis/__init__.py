"""Work out what the operations that users chain do to a plan's dataset."""
