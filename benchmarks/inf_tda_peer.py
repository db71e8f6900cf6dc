"""One run of inf-tda on cook-2010. `inf_tda.py` starts it with the Python of inf-tda's own environment.

Arguments: the folder cook-2010, the order of the hierarchy, ρ, and the Parquet file to write.
"""

import math
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from InfTDA import inf_tda
from InfTDA.differential_privacy import get_rho_from_budget

DELTA = 1e-10
CELLS = pd.MultiIndex.from_product([[1, 2], [1, 2], range(1, 8)], names=["voting_age", "hispanic", "race"])
# The county is left out: inf-tda keeps the grand total exact, so a level for it would waste budget.
ORDERS = {
    "areas-first": ["tract", "block_group", "block", "cell"],
    "cells-first": ["cell", "tract", "block_group", "block"],
}


def main(folder: Path, order: str, rho: float, out: Path) -> None:
    blocks = pd.Index(pd.read_parquet(folder / "areas.parquet")["geoid"]).sort_values()
    counts = pd.read_parquet(folder / "counts.parquet")
    # Empty cells must be listed too, or they would get no noise.
    table = np.zeros((len(blocks), len(CELLS)), np.int64)
    cells = CELLS.get_indexer(pd.MultiIndex.from_frame(counts[CELLS.names]))
    np.add.at(table, (blocks.get_indexer(counts["geoid"]), cells), counts["count"])
    block, cell = np.divmod(np.arange(table.size), len(CELLS))
    keys = {
        "tract": pd.factorize(blocks.str[:11])[0][block],
        "block_group": pd.factorize(blocks.str[:12])[0][block],
        "block": block,
        "cell": cell,
    }
    index = pd.MultiIndex.from_arrays([keys[name] for name in ORDERS[order]])
    budget = rho + 2 * math.sqrt(rho * math.log(1 / DELTA)), DELTA
    assert math.isclose(get_rho_from_budget(budget), rho)
    noisy = inf_tda(pd.Series(table.ravel(), index), budget, contribution=1, privacy_type="bounded")
    noisy.index.names = ORDERS[order]
    result = CELLS[noisy.index.get_level_values("cell")].to_frame(index=False)
    result.assign(geoid=blocks[noisy.index.get_level_values("block")], count=noisy.to_numpy()).to_parquet(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), Path(sys.argv[4]))
