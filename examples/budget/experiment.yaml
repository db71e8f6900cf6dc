# Which epsilon, and which split? docs/settings.md walks through the results.
#
#   topdown experiment examples/budget/experiment.yaml --out out/budget
pipeline: pipeline.yaml

variants:  # The others are compared with the first.
  even: {}
  blocks first:
    privacy.split: {state: 1, county: 1, tract: 1, block_group: 1, block: 12}

grid:  # Every variant runs at every value.
  privacy.epsilon: [2, 4, 8]

replicates: 2  # Enough for a first look. Use 10 or more to decide.
