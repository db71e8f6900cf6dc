"""Regressions on the confidential records, for the question that no table answers."""
