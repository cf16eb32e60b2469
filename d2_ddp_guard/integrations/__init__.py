"""A driver and an adapter for each trainer."""
