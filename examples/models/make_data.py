"""Write people.csv: made-up workers, whose pay and pensions follow the formulas below."""

from pathlib import Path

import numpy as np
import pandas as pd

rng, size = np.random.default_rng(1), 8000
age, level = rng.integers(18, 66, size), rng.choice(3, size, p=[0.3, 0.45, 0.25])
pay = np.maximum(12_000 + 400 * age + 9000 * level + rng.normal(0, 7000, size), 0)
pension = rng.logistic(size=size) < -3 + 0.06 * age + 0.7 * level
people = {
    "age": age,
    "education": np.array(["basic", "secondary", "degree"])[level],
    "pay": pay.round(-2).astype(int),
    "pension": np.where(pension, "yes", "no"),
}
pd.DataFrame(people).to_csv(Path(__file__).with_name("people.csv"), index=False)
