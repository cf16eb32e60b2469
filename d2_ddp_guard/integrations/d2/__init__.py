"""Guards detectron2. This is the only package that imports it."""
