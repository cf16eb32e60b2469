"""Rules about the ranks of a distributed job. They import no torch."""
