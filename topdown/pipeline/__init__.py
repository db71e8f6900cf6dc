"""The pipeline file: its keys, and how it is read."""
