"""Makes the guard's own functions raise, one at a time, during a healthy training."""
