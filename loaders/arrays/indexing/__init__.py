"""What the formats share in indexing their files."""
