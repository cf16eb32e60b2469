"""The ranks of a job: the line between them, the one stop, the watchdog and the launcher."""
