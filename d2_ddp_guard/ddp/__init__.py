"""The wrapper, and what ranks say to each other. No detectron2."""
