"""Records the collectives that the script begins, so that a hang or a death can be explained."""
