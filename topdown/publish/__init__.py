"""From a release to what an office publishes. Nothing here reads the confidential input.

Read in this order:

breakdown, groups   a table's entries, and its areas
questions           the tables that a user asks of a finished release
figures             the counts of such a table, in the release and in each replicate
statistics          how counts, shares and any other statistic give their figures
table               the one published table: each figure with its margin, flag and note
tabulate, export    the two commands, and the list of formats
exports/            what writes that table, or the records, to files
replicate           the command that makes replicates; replicates/ stores them, and turns them into margins
inference/          unbiased estimates and their variances, from the measurements
"""
