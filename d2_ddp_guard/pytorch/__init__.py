"""Small helpers over torch, and every use of its private parts."""
