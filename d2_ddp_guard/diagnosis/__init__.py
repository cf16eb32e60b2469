"""Runs a failed step again, in parts, to find its cause. Nothing here runs in a healthy step."""
