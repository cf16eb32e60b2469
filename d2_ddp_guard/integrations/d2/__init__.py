"""The detectron2 adapter: the only package that imports detectron2."""
