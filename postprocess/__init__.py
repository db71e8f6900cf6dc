"""From noisy measurements and public facts to consistent tables. Nothing here sees the input.

Read it in the order in which a run uses it:

1. `bounds` and `clusters` pass the rules up the tree, so that every parent can be split.
2. `estimate/` passes the measurements up by least squares, and `pooling` does so an entry at a time.
3. `estimators` choose what each level aims at. `bayes` has a `prior`.
4. `downward` splits each parent. It states the problem (`family`), solves it (`fit/`), makes the result whole
   (`round/`), and mends the if_any rules (`implications`).
5. `deal/` fills in the other attributes where the whole table is too large to fit.
6. `sums` fits amounts to the finished counts.

`groups` and `compiled` serve them all.
"""
