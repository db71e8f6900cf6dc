"""Least squares: a parent's table shared among its children, in real numbers."""
