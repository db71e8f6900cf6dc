# Which epsilon, and which split? docs/tutorial-budget.md walks through the results.
#
#   topdown experiment examples/budget/experiment.yaml --out out/budget
pipeline: pipeline.yaml

variants:  # The others are compared with the first.
  even: {}
  tracts first:
    privacy.split: {state: 1, county: 1, tract: 12, block_group: 1, block: 1}
  blocks first:
    privacy.split: {state: 1, county: 1, tract: 1, block_group: 1, block: 12}

grid:  # Every variant runs at every value.
  privacy.epsilon: [1, 2, 4, 8, 16]

replicates: 10
