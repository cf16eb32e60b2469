"""Plants faults in real two-rank training runs, and records what stock detectron2 and the guard make of them."""
