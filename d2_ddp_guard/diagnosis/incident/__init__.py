"""Writes a failed step to an incident folder, and reads it back. Nothing in it is ever unpickled."""
