"""Datasets, mappers and the samples that they give."""
