"""What a run leaves under OUTPUT_DIR/guard, besides its findings. Reading it needs no torch."""
