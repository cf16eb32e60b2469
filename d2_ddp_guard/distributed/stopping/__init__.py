"""Ends a job on all ranks with one cause: the stop's state machine, and the watchdog that feeds it."""
