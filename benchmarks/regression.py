"""Accuracy of `topdown fit` on acs-2019 at ε = 1, beside a fit with no privacy and diffprivlib's.

    python benchmarks/regression.py DATA        (needs scikit-learn and diffprivlib)

The outcome is an income of 50,000 dollars or more. Each run holds out a random quarter of those over 14.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from diffprivlib.models import LogisticRegression as PrivateRegression
from sklearn.linear_model import LogisticRegression

import topdown
from topdown.common.terminal import table

CATEGORIES = {
    "SEX": [1, 2],
    "MSP": [*range(1, 7)],
    "RAC1P": [*range(1, 10)],
    "OWN_RENT": [0, 1, 2],
    "EDU": [*range(1, 13)],
    "INDP_CAT": ["N", *range(19)],
}
MODEL = {
    "outcome": {"column": "PINCP", "categories": {"breaks": [-(10**6), 50_000]}, "event": ["50000+"]},
    "predictors": {"AGEP": {"number": {"from": 15, "to": 99}}}
    | {name: {"categories": values} for name, values in CATEGORIES.items()},
    "privacy": {"epsilon": 1, "delta": "1e-6"},
}


def indicators(people: pd.DataFrame) -> np.ndarray:
    return np.column_stack([people[name] == str(each) for name in CATEGORIES for each in CATEGORIES[name]])


def accuracies(people: pd.DataFrame, seed: int) -> dict[str, float]:
    held_out = np.random.default_rng(seed).random(len(people)) < 1 / 4
    age, rich = people["AGEP"].astype(float).to_numpy(), people["PINCP"].astype(float).to_numpy() >= 50_000
    with TemporaryDirectory() as folder:
        ours = topdown.fit(MODEL, Path(folder) / "out", input=people[~held_out]).coefficients["coefficient"]
    terms = np.column_stack([(age - 57) / 42, indicators(people)])
    others = {
        "no privacy": LogisticRegression(C=1e4, max_iter=2000),
        "diffprivlib, pure ε = 1": PrivateRegression(
            epsilon=1, data_norm=(1 + len(CATEGORIES)) ** 0.5, C=0.05
        ),
    }
    predicted = {
        name: each.fit(terms[~held_out], rich[~held_out]).predict(terms) for name, each in others.items()
    }
    predicted["topdown, ε = 1 at δ = 1e-6"] = ours[0] + ours[1] * age + terms[:, 1:] @ ours[2:] > 0
    predicted["always the commoner answer"] = np.zeros(len(people), bool)
    return {name: 100 * (each == rich)[held_out].mean() for name, each in predicted.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    people = pd.read_csv(args.data / "acs-2019" / "persons.csv.gz", dtype=str).query("PINCP != 'N'")
    results = pd.DataFrame([accuracies(people, seed) for seed in range(args.runs)])
    rows = [(name, f"{each.mean():.2f}", f"{each.std():.2f}") for name, each in results.items()]
    print(f"{len(people):,} people\n{table(rows, ['fit', 'accuracy, %', 'sd'], right_from=1)}")
