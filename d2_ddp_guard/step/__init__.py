"""Defines what a step holds, the `Adapter` and `Check` interfaces, and the checks."""
