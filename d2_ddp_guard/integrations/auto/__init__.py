"""Holds what `install()` does in torch itself, for a loop of no known trainer."""
