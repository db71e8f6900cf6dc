# The made-up country in data/, with three queries and the accuracy that its users need.
version: 1

input: {path: ../../data/counts.csv, area: geoid, count: count, public: true}

geography:
  path: ../../data/areas.csv
  area: geoid
  levels:
    state: {prefix: 2}
    county: {prefix: 5}
    tract: {prefix: 11}
    block_group: {prefix: 12}
    block: {prefix: 15}
  overlays: [place, district]
  coordinates: [east, north]  # For the maps in `topdown evaluate`.
  lookups:
    - {path: points.csv, area: geoid, columns: {east: east, north: north}}

attributes:
  gq_type: {from: 0, to: 7}
  voting_age: [1, 2]
  hispanic: [1, 2]
  race: {from: 1, to: 63}

queries:
  total: []
  hispanic_race: [hispanic, race]
  detailed: [gq_type, voting_age, hispanic, race]

# A first guess. With no split, every level and query gets an equal share.
privacy: {epsilon: 8, delta: 1e-10}

invariants:
  state: [total]

# The accuracy that the users need.
targets:
  - {geography: block, query: hispanic_race, within: 10%, share: 90%, min_total: 50}
  - {geography: block, query: total, within: 5, share: 95%}
