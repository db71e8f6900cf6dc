# Three products that agree, on one budget: homes, the redistricting table, and ages. The data is made up.
#   topdown run examples/linked/census.yaml --out out/linked
version: 1

geography:
  path: blocks.csv
  area: geoid
  levels:
    state: {prefix: 2}
    block_group: {prefix: 12}
    block: {prefix: 15}

privacy:
  rho: 6

products:
  housing:
    input: {path: homes.csv, area: geoid, wide: occupancy}
    attributes:
      occupancy: [vacant, occupied]
    tables:
      H1: {title: Homes by occupancy, by: [occupancy]}
    invariants:
      block: [total]

  persons:
    input: {path: people.csv, area: geoid}
    attributes:
      gq_type: {from: 0, to: 7}  # 0 is a household; the rest are kinds of group quarters.
      voting_age: [1, 2]  # Under 18; 18 and over.
      hispanic: [1, 2]  # Not Hispanic; Hispanic.
      race: {from: 1, to: 63}
    tables:
      P1: {title: Population by Hispanic origin and race, by: [hispanic, race]}
      P2: {title: Population by voting age and Hispanic origin, by: [voting_age, hispanic]}
      P3: {title: Population by kind of residence and voting age, by: [gq_type, voting_age]}
    invariants:
      state: [total]
    constraints:
      # Each occupied home has a resident, and a block without one has no household residents.
      # The published homes are noisy, so the input need not obey this. The release will.
      - where: {gq_type: [0]}
        min: {product: housing, where: {occupancy: [occupied]}}
        max: {product: housing, where: {occupancy: [occupied]}, times: 99999}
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

  detail:
    input: {path: people.csv, area: geoid}
    attributes:
      hispanic: [1, 2]
      sex: [female, male]
      age: {from: 0, to: 99}
    recodes:
      voting_age:  # Named and coded as in persons, so that the tie can use it.
        of: age
        groups: {1: {from: 0, to: 17}, 2: {from: 18, to: 99}}
      age_group: {of: age, breaks: [0, 18, 40, 65]}
    tables:
      D1: {title: Population by sex and age group, by: [sex, age_group]}
      D2: {title: Population by sex and single year of age, by: [sex, age], geographies: [state, block_group]}
    # In every block, this margin equals that of persons. The state totals follow from it.
    ties:
      - {product: persons, by: [voting_age, hispanic]}
