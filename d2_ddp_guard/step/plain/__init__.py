"""Holds the adapter for a model of no known framework."""
