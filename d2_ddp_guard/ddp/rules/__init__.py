"""Rules about how a model uses DDP. They take plain values, so they import no torch."""
