"""Runs a guarded training: `Guard` for users, `Session` for drivers, the order of a step and the update gate."""
