# Third product: single years of age by sex, which add up to the published redistricting table.
#   topdown run examples/linked/detail.yaml --out out/detail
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
  hispanic: [1, 2]
  sex: [female, male]
  age: {from: 0, to: 99}

recodes:
  voting_age:  # Named and coded as in persons.yaml, so that the tie can use it.
    of: age
    groups: {1: {from: 0, to: 17}, 2: {from: 18, to: 99}}
  age_group:
    of: age
    groups:
      0 to 17: {from: 0, to: 17}
      18 to 39: {from: 18, to: 39}
      40 to 64: {from: 40, to: 64}
      65 and over: {from: 65, to: 99}

queries:
  sex_age_group: [sex, age_group]
  detailed: [hispanic, sex, age]

privacy:
  rho: 2

# In every block, this margin equals the one already published. The state totals follow from it.
ties:
  - {release: ../../out/persons, by: [voting_age, hispanic]}

tables:
  D1: {title: Population by sex and age group, by: [sex, age_group]}
  D2: {title: Population by sex and single year of age, by: [sex, age], geographies: [state, block_group]}
