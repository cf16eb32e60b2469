"""The checks that every guarded step gets."""
