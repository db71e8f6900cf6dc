"""Empirical checks: that the noise is as claimed, and that the protection is needed."""
