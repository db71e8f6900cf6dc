# Households, with what their members say of them, and their incomes. From the root of the checkout:
#   topdown run examples/households/households.yaml --out out/households
version: 1

input:  # A record is a household. The data is made up, by make_data.py.
  path: households.csv
  area: ward
  members: {path: persons.csv, key: household, head: {relationship: [head]}}
  derive:
    size: {members: {}}
    children: {members: {age: {from: 0, to: 17}}}
    head_age: {head: age}

geography:
  path: areas.csv
  area: ward
  levels: {country: {}, district: {column: district}, ward: {column: ward}}

attributes:
  size: {from: 1, to: 6, top_code: true}
  tenure: [owned, rented]
  children: {from: 0, to: 2, top_code: true}
  head_age: {breaks: [18, 35, 65]}

tables:
  H1: {title: Households by tenure and size, by: [tenure, size]}
  H2: {title: Households by age of the head and children, by: [head_age, children], geographies: [country, district]}

sums:
  income: {from: 0, to: 150000, unit: 100, by: [tenure], levels: [country, district], share: 1/4}

privacy:
  rho: 2
  protect: person
