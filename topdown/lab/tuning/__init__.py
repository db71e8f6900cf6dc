"""Choosing the budget and its split for a pipeline's targets.

Read in this order:
- `solving`: the best split under the closed form of `pipeline/approximation.py`, as corrected by trials.
- `goals`: a pipeline's targets and floors in the terms of those two.
- `evaluators`: a trial of one split, from exact variances or by simulated runs.
- `search`: solving and trying in turn.
- `optimize` is the command, and `outcome` is what it reports.
"""
