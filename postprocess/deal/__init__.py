"""Records for schemas too large for a dense table, dealt from each parent to its children.

Begin with `dealer`. `annealing` runs the loops of `changing` at the top level and of `exchanging` below it.
Those work on `records`, and keep them out of the structural `zeros`.
"""
