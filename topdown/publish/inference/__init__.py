"""The best linear unbiased estimate of any table, and its exact variance. It never sees the input."""
