"""Guards Lightning, under both of its package names."""
