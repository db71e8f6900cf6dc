"""The privacy kernel: the rest of topdown proposes, and this package checks, charges, draws and states.

It takes plain data, and imports nothing of ours but `topdown.common`. Read it in this order:

sensitivity, mechanisms, proposal   what a query costs, and the checks that a run must pass
measure, curator, gradients         true counts in, noisy answers out
store, ledger                       one draw for one charge, and a limit that is never passed
accounting, statement               what is said of it all
randomness, inversion, samplers     exact draws
"""
