"""The upward pass: each area's best linear unbiased estimate from its own subtree."""
