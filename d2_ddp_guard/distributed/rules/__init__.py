"""Rules about ranks. They import no torch."""
