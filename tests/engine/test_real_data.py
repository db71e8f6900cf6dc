"""Real census data. benchmarks/performance.py runs the larger sets."""

import pandas as pd
import pytest
from worlds import SHARED_DATA, needs_shared_data

import topdown

pytestmark = [needs_shared_data, pytest.mark.slow]


def test_person_records_come_back_at_a_huge_budget(tmp_path):
    topdown.run(
        SHARED_DATA / "perry-ppmf" / "pipeline.yaml", tmp_path / "out", overrides={"privacy.rho": 10**9}
    )
    blocks = pd.read_parquet(tmp_path / "out" / "counts" / "block.parquet")
    assert blocks["count"].sum() == 10_588 and blocks["area"].nunique() == 511


def test_voting_age_may_be_invariant_in_cook_tracts(tmp_path):
    folder, invariant = SHARED_DATA / "cook-2010", {"invariants.tract": ["voting_age"]}
    topdown.run(folder / "pipeline.yaml", tmp_path / "out", overrides=invariant, workers=1)
    truth = pd.read_parquet(folder / "counts.parquet")
    tracts = pd.read_parquet(tmp_path / "out" / "counts" / "tract.parquet")
    expected = truth.groupby([truth["geoid"].str[:11], "voting_age"])["count"].sum()
    assert tracts.groupby(["area", "voting_age"])["count"].sum().to_dict() == expected.to_dict()
