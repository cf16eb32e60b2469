"""The per-step guard for any PyTorch loop. No detectron2."""
