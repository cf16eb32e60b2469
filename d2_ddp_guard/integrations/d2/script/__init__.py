"""Implements the training script, `d2-guard train`."""
