"""The `bayes` estimator's prior on the smallest areas."""
