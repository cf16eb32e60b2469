"""Checks a detectron2 run's config, data, model and evaluation before the first step."""
