"""The release folder: its files, its manifest, and the checks on them."""
