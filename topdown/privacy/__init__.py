"""The privacy kernel: the rest of topdown proposes, and this package checks, charges, draws and states.

It takes plain data, and imports nothing of ours but `topdown.common`. docs/privacy.md is its guide.
"""
