"""Choosing the budget and its split for a pipeline's targets.

Read in this order:
- `goals`: the targets' errors in a trial of one split, from exact variances or by simulated runs.
- `solving`: the best split under the closed form of `pipeline/approximation.py`, as corrected by trials.
- `search`: solving and trying in turn.
- `optimize` is the command, and `outcome` is what it reports.
"""
