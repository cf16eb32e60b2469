"""`Guard`: the order of a step, and the runners of its checks."""
