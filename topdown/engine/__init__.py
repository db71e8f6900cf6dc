"""A run: its stages, the tasks that they are made of, and its journal."""
