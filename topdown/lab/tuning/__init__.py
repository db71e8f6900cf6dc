"""Choosing the budget and its split for a pipeline's targets."""
