# From a spreadsheet and a lookup table to a workbook. The country is made up.
# docs/tutorial.md explains each section.
version: 1

input:
  path: census.xlsx
  area: Code
  wide: age
  ignore: [Total]

geography:
  path: areas.csv
  encoding: cp1252
  area: Code
  levels:
    country: {}
    region: {column: Region}
    district: {column: District}
    enumeration area: {column: Code}
  overlays: [health_zone]

attributes:
  sex: [F, M]
  age: [0-14, 15-29, 30-49, 50-64, 65+]

labels:
  sex: {F: Female, M: Male}

recodes:
  stage:
    of: age
    groups: {Children: [0-14], Working age: [15-29, 30-49, 50-64], Older people: [65+]}

tables:
  T1:
    title: Residents by sex and age
    by: [sex, age]
    geographies: [country, region, district]
    note: Age is in completed years on census day.
  T2:
    title: Residents by stage of life
    by: [stage]
    geographies: [district, enumeration area]
  T3:
    title: Women aged 15 to 49
    by: [age]
    where: {sex: [F], age: [15-29, 30-49]}
    geographies: [country, health_zone]

privacy:
  epsilon: 4
  delta: 1e-9

invariants:
  country: [total]
