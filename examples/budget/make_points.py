"""Write points.csv: a made-up place on the map for each block of data/areas.csv.

python examples/budget/make_points.py
"""

from pathlib import Path

import numpy as np
import pandas as pd

HERE = Path(__file__).parent
PREFIXES = (2, 5, 11, 12, 15)
"""The lengths of the ids of states, counties, tracts, block groups and blocks."""
GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))

ids = pd.read_csv(HERE.parents[1] / "data" / "areas.csv", dtype=str)["geoid"]
points, radius, above = np.zeros(len(ids), complex), np.full(len(ids), 100.0), 0
for prefix in PREFIXES:
    # Children stand in their parent's disc as the seeds in a sunflower do.
    family = ids.str[:prefix].groupby(ids.str[:above])
    rank, count = family.rank(method="dense").to_numpy() - 1, family.transform("nunique").to_numpy()
    points += (count > 1) * radius * np.sqrt((rank + 0.5) / count) * np.exp(1j * GOLDEN_ANGLE * rank)
    radius, above = 0.95 * radius / np.sqrt(count), prefix
pd.DataFrame({"geoid": ids, "east": points.real, "north": points.imag}).round(2).to_csv(
    HERE / "points.csv", index=False
)
