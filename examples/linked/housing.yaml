# First product: homes by occupancy. The data is made up.
#   topdown run examples/linked/housing.yaml --out out/housing
version: 1

input:
  path: homes.csv
  area: geoid
  wide: occupancy

geography:
  path: blocks.csv
  area: geoid
  levels:
    state: {prefix: 2}
    block_group: {prefix: 12}
    block: {prefix: 15}

attributes:
  occupancy: [vacant, occupied]

queries:
  total: []
  detailed: [occupancy]

privacy:
  rho: 1/2
  split:  # The totals are exact, so nothing is spent on them.
    state: {weight: 1, queries: {detailed: 1}}
    block_group: {weight: 1, queries: {detailed: 1}}
    block: {weight: 2, queries: {detailed: 1}}

invariants:
  block: [total]
