"""The pipeline file, and all that follows from it by public facts alone. Read it in this order.

Reading a file
    `document`: YAML, overrides, and errors that name their line.
Its sections, each of which checks itself
    `attributes`, `constraints`, `statistics` and `tables`.
The whole
    `draft`: `privacy` and the other sections together, as they were written.
    `households`, `default_queries`: what a draft leaves to be worked out.
    `model`: the `Pipeline`, which is a draft that has been checked and completed.
    `products`: a file of several pipelines with one budget, and what each needs of earlier ones.
What follows from it
    `budget`: the noise that is proposed to the kernel. `moments`: its variance.
    `split`: the best shares once the geography is known, by the closed form of `approximation`.
    `rules`: invariants, ties and constraints as sets of cells.
    `design`: both, with the method and the batches. `zeros`: the entries that need no noise.
    `determined`: the figures that a release supports, found with `crosstabs`.
"""
