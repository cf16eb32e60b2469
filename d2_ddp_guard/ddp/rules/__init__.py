"""Rules about ranks. They take plain facts, so they import no torch."""
