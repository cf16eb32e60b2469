"""Holds the adapter and the checks for a step of a detectron2 model."""
