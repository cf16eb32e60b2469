"""One self-contained HTML page about a run or a dataset. It needs no torch."""
