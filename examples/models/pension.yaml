# Who has a pension? The people are made up: make_data.py has the true coefficients.
input: {path: people.csv}

outcome: {column: pension, categories: ["no", "yes"], event: ["yes"]}

predictors:
  age: {number: {from: 18, to: 65}}
  education: {categories: [basic, secondary, degree]}

privacy: {epsilon: 1, delta: 1e-6}
