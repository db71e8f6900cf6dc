"""Runs, and all else that post-processes a tree. Read in this order:

run, attempt                 the sequence of a run, and one product's part: refuse, charge, draw and finish
resuming                     what its folder holds already, and whether it may go on from that
workspace, history           what it remembers, so that no budget is spent twice
counting, measuring          the stages that touch true counts
stages                       the stages that put the release's folder together
driver, storage              the passes that make the tables, over files or in memory
steps, observing             one batch's turn in those passes, for the counts
simulation, verify           the driver's other users: trials and replays
cluster, forking, preload    where the tasks execute
costs                        what a run will take
"""
