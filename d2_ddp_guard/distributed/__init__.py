"""Coordinates the ranks of a job: messages between them, a stop on all ranks, the watchdog and the launcher."""
