"""Holds the rules about annotations. Each serves a file, a record and a batch alike."""
