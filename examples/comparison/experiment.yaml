# topdown beside the methods that offices use today. docs/settings.md walks through the results.
#
#   topdown experiment examples/comparison/experiment.yaml --out out/comparison
pipeline: ../budget/pipeline.yaml

variants:
  topdown: {postprocess.estimator: bayes}

grid:
  privacy.epsilon: [4, 8, 16]

methods:  # For comparison only: they have no epsilon, and make no release.
  cell key: {method: cell-key, max_change: 2, variance: 1}
  rounding to 5: {method: rounding, base: 5}
  suppression under 3: {method: suppression, threshold: 3}
  swapping 5%: {method: swapping, rate: 5%, similar: [gq_type, voting_age], within: tract}
  swapping 10%: {method: swapping, rate: 10%, similar: [gq_type, voting_age], within: tract}

reconstruction: {areas: 100}  # The blocks that are attacked in each trial.
replicates: 2  # Enough for a first look. Use 10 or more to decide.
