"""Owns all that the guard changes in the user's process: patches, signals, threads, forks and exit."""
