"""What the commands need to know about any format of arrays."""
