"""MMEngine and MMDetection 3."""
