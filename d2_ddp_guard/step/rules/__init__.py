"""Rules about one training step. They take numbers already read back, so they import no torch."""
