"""Findings, rules, settings and policy. Standard library only."""
