"""Composes valid training programs from seeds, and runs each with and without the guard."""
