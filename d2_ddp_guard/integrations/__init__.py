"""Holds a driver and an adapter for each trainer."""
