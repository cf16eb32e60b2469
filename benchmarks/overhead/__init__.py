"""What the guard costs. `make bench` runs every part."""
