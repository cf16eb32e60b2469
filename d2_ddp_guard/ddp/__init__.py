"""`GuardedDDP`."""
