"""The best linear unbiased estimate of any table, and its exact variance. It never sees the input.

`unbiased` gives the estimates and `variances` their variances. For a table that is fitted whole, those rest
on `strata`. Where records are dealt, both come from `direct`. `totals` has the estimates of totals
alone, as the driver's steps, at little enough cost for every replicate.
"""
