# Second product: the redistricting table, which takes its bounds from the published homes.
#   topdown run examples/linked/persons.yaml --out out/persons
version: 1

input:
  path: people.csv
  area: geoid

geography:
  path: blocks.csv
  area: geoid
  levels:
    state: {prefix: 2}
    block_group: {prefix: 12}
    block: {prefix: 15}

attributes:
  gq_type: {from: 0, to: 7}  # 0 is a household; the rest are kinds of group quarters.
  voting_age: [1, 2]  # Under 18; 18 and over.
  hispanic: [1, 2]  # Not Hispanic; Hispanic.
  race: {from: 1, to: 63}

queries:
  total: []
  residence_age: [gq_type, voting_age]
  hispanic_race: [hispanic, race]
  detailed: [gq_type, voting_age, hispanic, race]

privacy:
  rho: 2

invariants:
  state: [total]

constraints:
  # Each occupied home has a resident, and a block without one has no household residents.
  # The published homes are noisy, so the input need not obey this. The release will.
  - where: {gq_type: [0]}
    min: {release: ../../out/housing, where: {occupancy: [occupied]}}
    max: {release: ../../out/housing, where: {occupancy: [occupied]}, times: 99999}
  # Group quarters need a facility of their type, and each facility holds somebody.
  - {where: {gq_type: [1]}, min: {column: gq_1}, max: {column: gq_1, times: 99999}}
  - {where: {gq_type: [2]}, min: {column: gq_2}, max: {column: gq_2, times: 99999}}
  - {where: {gq_type: [3]}, min: {column: gq_3}, max: {column: gq_3, times: 99999}}
  - {where: {gq_type: [4]}, min: {column: gq_4}, max: {column: gq_4, times: 99999}}
  - {where: {gq_type: [5]}, min: {column: gq_5}, max: {column: gq_5, times: 99999}}
  - {where: {gq_type: [6]}, min: {column: gq_6}, max: {column: gq_6, times: 99999}}
  - {where: {gq_type: [7]}, min: {column: gq_7}, max: {column: gq_7, times: 99999}}
  # Children in households live in a block that has an adult in one.
  - {if_any: {gq_type: [0], voting_age: [1]}, then_some: {gq_type: [0], voting_age: [2]}}
