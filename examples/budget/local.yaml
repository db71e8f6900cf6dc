# What does it cost to trust nobody with the true answers? The local model against the central one.
#
#   topdown experiment examples/budget/local.yaml --out out/local
pipeline: pipeline.yaml

set:
  privacy.delta: null  # Pure epsilon on both sides.
  targets: null

variants:
  central: {}
  randomised response: {privacy.neighbours: local, privacy.mechanism: randomised-response}
  RAPPOR: {privacy.neighbours: local, privacy.mechanism: rappor}

grid:
  privacy.epsilon: [1, 2, 4, 8]

criteria:
  - {geography: state, query: hispanic_race}
  - {geography: tract, query: hispanic_race}
  - {geography: block, query: hispanic_race}

replicates: 5
