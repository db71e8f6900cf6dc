# Persons, with their households' size and tenure. They agree with the published households in every ward.
#   topdown run examples/households/persons.yaml --out out/members
version: 1

input:  # A record is a person. The ward and the tenure are in the households' file.
  path: persons.csv
  area: ward
  households: {path: households.csv, key: household, max_persons: 6}
  derive:
    size: {members: {}}

geography:
  path: areas.csv
  area: ward
  levels: {country: {}, district: {column: district}, ward: {column: ward}}

attributes:
  size: {from: 1, to: 6, top_code: true}
  tenure: [owned, rented]
  relationship: [head, partner, child, other]
  age: {breaks: [0, 18, 35, 67]}
  sex: [female, male]

tables:
  P1: {title: Persons by sex and age, by: [sex, age]}
  P2: {title: Persons by relationship to the head, by: [relationship]}
  P3: {title: Persons by tenure, by: [tenure]}

# Each published household stands for `size` persons, of whom exactly one is its head.
ties:
  - {release: ../../out/households, by: [size, tenure], persons: size, head: {relationship: [head]}}

# Hours worked by those of working age. An empty cell means that a person does not work.
sums:
  hours:
    from: 0
    to: 60
    unit: 0.5
    missing: 0
    where: {age: [18-34, 35-66]}
    by: [sex]
    levels: [country, district]
    share: 1/5

privacy:
  rho: 2
  protect: person
