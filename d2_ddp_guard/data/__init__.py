"""Annotations as columns, and the checks on them. No torch."""
