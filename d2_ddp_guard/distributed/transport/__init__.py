"""Carries the guard's own messages between ranks, over connections that training does not use."""
