import runpy
from pathlib import Path

import pandas as pd

from topdown.pipeline.model import load_pipeline
from topdown.us.synth import synth


def test_the_wide_data_holds_the_synthetic_people(tmp_path):
    wide_data = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "wide_data.py")["wide_data"]
    pipeline = load_pipeline(wide_data(tmp_path / "wide", blocks=100))
    assert pipeline.cells.size == 29_232
    wide = pd.read_parquet(pipeline.input.path).assign(voting_age=lambda rows: 1 + (rows.age >= 18))
    narrow = pd.read_parquet(synth(100, tmp_path / "narrow").parent / "counts.parquet")
    keys = ["geoid", "voting_age", "hispanic", "race"]
    assert wide.groupby(keys)["count"].sum().to_dict() == narrow.groupby(keys)["count"].sum().to_dict()
