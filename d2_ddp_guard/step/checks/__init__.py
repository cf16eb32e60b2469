"""Holds the checks that run during a guarded training step."""
