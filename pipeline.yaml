# A first release: the made-up country in data/, with the settings of the 2020 US redistricting data.
#
#   topdown plan pipeline.yaml             shows the budget and the noise, and reads no input
#   topdown run pipeline.yaml --out out    makes the release
#
# topdown measures each query in each area with noise. Then, from the top level down, it finds the
# non-negative whole counts that fit those measurements best and add up to their parents'.
version: 1

# The data to protect: how many people each block has in each cell. Paths are relative to this file.
input:
  path: data/counts.csv
  area: geoid
  count: count
  public: true  # These people are made up, so settings may be tuned on them. Remove this for real data.

# Public: every block, empty or not. Its ids and the columns named here are published exactly.
geography:
  path: data/areas.csv
  area: geoid
  levels:  # Top to bottom. An area's id is the first digits of its blocks' ids.
    nation: {}
    state: {prefix: 2}
    county: {prefix: 5}
    tract: {prefix: 11}
    block_group: {prefix: 12}
    block: {prefix: 15}
  # Areas off the hierarchy, tabulated from blocks. An empty value means "in none".
  overlays: [place, district]
  size: housing_units  # A public hint of each block's size.

# Every combination of these values is a cell.
attributes:
  # 0 household, 1 adult correctional, 2 juvenile, 3 nursing, 4 other institution,
  # 5 college housing, 6 military, 7 other group quarters.
  gq_type: {from: 0, to: 7}
  voting_age: [1, 2]  # Under 18; 18 and over.
  hispanic: [1, 2]  # Not Hispanic; Hispanic.
  race: {from: 1, to: 63}  # The six races alone, then their combinations.

# Coarser versions of an attribute, for use in queries.
recodes:
  institution:
    of: gq_type
    groups: {household: [0], institutional: [1, 2, 3, 4], other: [5, 6, 7]}

# The tables that are measured, with noise, in every area.
queries:
  total: []
  race: [race]
  hispanic: [hispanic]
  voting_age: [voting_age]
  institution: [institution]
  gq_type: [gq_type]
  hispanic_race: [hispanic, race]
  age_race: [voting_age, race]
  age_hispanic: [voting_age, hispanic]
  age_hispanic_race: [voting_age, hispanic, race]
  detailed: [gq_type, voting_age, hispanic, race]

privacy:
  rho: 293764/114921  # The 2020 budget for persons, in zCDP: epsilon is 17.14 at this delta.
  delta: 1e-10
  neighbours: replace  # The guarantee covers any change to one person's record.
  # The 2020 weights of the levels, and of the queries within each. More weight means less noise.
  split:
    nation:
      weight: 104
      queries: {race: 52, hispanic: 26, voting_age: 26, institution: 26, gq_type: 26, hispanic_race: 130,
                age_race: 130, age_hispanic: 26, age_hispanic_race: 442, detailed: 3213}
    state:
      weight: 1440
      queries: {total: 3773, race: 6, hispanic: 6, voting_age: 6, institution: 6, gq_type: 6,
                hispanic_race: 12, age_race: 12, age_hispanic: 6, age_hispanic_race: 34, detailed: 230}
    county:
      weight: 447
      queries: {total: 3126, race: 10, hispanic: 10, voting_age: 10, institution: 10, gq_type: 10,
                hispanic_race: 28, age_race: 28, age_hispanic: 10, age_hispanic_race: 101, detailed: 754}
    tract:
      weight: 687
      queries: {total: 1567, race: 8, hispanic: 5, voting_age: 5, institution: 5, gq_type: 5,
                hispanic_race: 1933, age_race: 20, age_hispanic: 5, age_hispanic_race: 67, detailed: 482}
    block_group:
      weight: 1256
      queries: {total: 1705, race: 3, hispanic: 3, voting_age: 3, institution: 3, gq_type: 3,
                hispanic_race: 1055, age_race: 9, age_hispanic: 3, age_hispanic_race: 24, detailed: 1288}
    block:
      weight: 165
      queries: {total: 5, race: 9, hispanic: 5, voting_age: 5, institution: 5, gq_type: 5,
                hispanic_race: 21, age_race: 21, age_hispanic: 5, age_hispanic_race: 71, detailed: 3945}

# Published exactly, and so outside the privacy guarantee.
invariants:
  state: [total]

# Public bounds on the number of people in each block. The input must obey them, and the release will.
constraints:
  # Nobody under 18 lives in a nursing facility.
  - {where: {gq_type: [3], voting_age: [1]}, max: 0}
  # Households need a housing unit.
  - {where: {gq_type: [0]}, max: {column: housing_units, times: 99999}}
  # Group quarters need a facility of their type, and each facility holds somebody.
  - {where: {gq_type: [1]}, min: {column: gq_1}, max: {column: gq_1, times: 99999}}
  - {where: {gq_type: [2]}, min: {column: gq_2}, max: {column: gq_2, times: 99999}}
  - {where: {gq_type: [3]}, min: {column: gq_3}, max: {column: gq_3, times: 99999}}
  - {where: {gq_type: [4]}, min: {column: gq_4}, max: {column: gq_4, times: 99999}}
  - {where: {gq_type: [5]}, min: {column: gq_5}, max: {column: gq_5, times: 99999}}
  - {where: {gq_type: [6]}, min: {column: gq_6}, max: {column: gq_6, times: 99999}}
  - {where: {gq_type: [7]}, min: {column: gq_7}, max: {column: gq_7, times: 99999}}
