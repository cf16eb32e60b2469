"""Guards MMEngine and MMDetection 3."""
