"""Reads and checks detectron2's datasets, its mappers, and the samples that they produce."""
