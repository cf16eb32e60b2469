"""Reads files and records into a `Table`."""
