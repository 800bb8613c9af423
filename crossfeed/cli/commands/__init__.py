"""The part of each command that is the same for every format."""
