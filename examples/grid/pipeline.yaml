# Cubes with subtotals for towns, and a grid, from one set of counts. The island is made up.
# docs/europe.md explains it.
version: 1

input: {path: persons.csv, area: town, coordinates: [x, y]}

geography:
  path: towns.geojson
  area: town
  levels: {country: {}, region: {column: region}, town: {column: town}}
  grids: {km5: 5000, km1: 1000}

attributes:
  sex: [F, M]
  age: {path: age.hrc, levels: [stage, age_group]}
  industry: {path: industry.csv, code: code, levels: {sector: {column: sector}}}

tables:
  ages: {by: [sex, age_group], geographies: [country, region]}
  jobs: {by: [sex, industry], geographies: [country, region, town]}
  grid_sex: {by: [sex], geographies: [km5, km1]}
  grid_age: {by: [stage], geographies: [km5, km1]}

privacy: {epsilon: 8, delta: 1e-9}

invariants:
  country: [total]
  km1: [populated]
