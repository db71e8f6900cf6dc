from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.pipeline.model import load_pipeline
from topdown.us.census import FACILITY_COLUMNS, PREFIXES
from topdown.us.synth import draw_country, synth

ROOT = Path(__file__).parents[2]


def make(folder, blocks, seed=0):
    synth(blocks, folder, seed=seed)
    return pd.read_parquet(folder / "areas.parquet"), pd.read_parquet(folder / "counts.parquet")


@pytest.mark.parametrize("blocks", [1, 2, 7, 36, 37, 104, 105, 560, 3_001, 21_000])
def test_a_country_has_the_blocks_asked_for_and_obeys_its_constraints(tmp_path, blocks):
    areas, counts = make(tmp_path, blocks, seed=blocks)
    assert len(areas) == blocks == areas.geoid.nunique()
    assert areas.geoid.str.fullmatch(r"\d{15}").all() and counts.geoid.isin(areas.geoid).all()
    assert (counts["count"] > 0).all() and not counts.drop(columns="count").duplicated().any()
    assert counts.query("gq_type == 3 and voting_age == 1").empty
    for kind, column in enumerate(["housing_units", *FACILITY_COLUMNS]):
        people = counts[counts.gq_type == kind].groupby("geoid")["count"].sum()
        people = people.reindex(areas.geoid, fill_value=0).to_numpy()
        assert (people <= 99_999 * areas[column]).all()
        assert kind == 0 or (people >= areas[column]).all()


def test_blocks_are_uneven_and_overlays_cut_across_block_groups(tmp_path):
    areas, counts = make(tmp_path, 10_000)
    people = counts.groupby("geoid")["count"].sum()
    assert 50 < people.sum() / len(areas) < 62
    assert len(people) < len(areas) and people.max() > 20 * people.median()
    assert set(counts.gq_type) == set(range(8))
    assert 0.1 < areas.place.isna().mean() < 0.6 and areas.district.notna().all()
    for overlay in "place", "district":
        assert areas.groupby(areas.geoid.str[:12])[overlay].nunique().max() > 1
        assert (areas[overlay].dropna().str[:2] == areas.geoid[areas[overlay].notna()].str[:2]).all()


def test_the_nation_has_the_fan_outs_of_the_united_states():
    states, counties, tracts = draw_country(5_900_000, np.random.default_rng(0)).ancestors
    assert [states[-1] + 1, counties[-1] + 1, tracts[-1] + 1, len(tracts)] == [51, 3_100, 85_000, 240_000]
    assert 230 < pd.Series(counties).groupby(states).nunique().max() < 270
    assert 2_300 < pd.Series(tracts).groupby(counties).nunique().max() < 2_700


def test_ids_keep_their_widths_at_the_limit():
    country = draw_country(limits.AREAS, np.random.default_rng(0))
    assert country.starts[-1] == limits.AREAS and np.diff(country.starts).max() <= 1000
    for areas, level in zip(country.ancestors, PREFIXES, strict=False):
        prefixes = country.ids // 10 ** (PREFIXES["block_group"] - PREFIXES[level])
        assert np.array_equal(np.sign(np.diff(prefixes)), np.diff(areas))


def test_the_seed_picks_the_country(tmp_path):
    first, again, other = (make(tmp_path / str(k), 50, seed)[1] for k, seed in enumerate([1, 1, 2]))
    assert first.equals(again) and not first.equals(other)


def test_the_pipeline_has_the_2020_budget(tmp_path):
    pipeline = load_pipeline(synth(1, tmp_path))
    split = pipeline.privacy.split
    assert pipeline.input.public and pipeline.cells.size == 2016
    assert [sum(level.queries.values()) for level in split.values()] == [4097, 4097, 4097, 4102, 4099, 4097]

    def variance(level, query):
        share = split[level].weight / Fraction(4099) * split[level].queries[query]
        return round(float(sum(split[level].queries.values()) / share / pipeline.privacy.rho), 2)

    assert [variance(level, "detailed") for level in split] == [19.66, 19.84, 19.49, 19.86, 4.06, 10.09]
    assert variance("block", "total") == 7963.26


def test_the_example_is_what_the_generator_writes(tmp_path):
    written = load_pipeline(synth(600, tmp_path, format="csv"))
    for name in "areas.csv", "counts.csv":
        assert (ROOT / "data" / name).read_text() == (tmp_path / name).read_text(), "see data/README.md"
    example = load_pipeline(ROOT / "pipeline.yaml")
    assert example.input.path == ROOT / "data" / "counts.csv"
    assert (example.attributes, example.constraints) == (written.attributes, written.constraints)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": 0}, "from 1 to"),
        ({"blocks": limits.AREAS + 1}, "from 1 to"),
        ({"blocks": 1, "seed": -1}, "--seed"),
        ({"blocks": 1, "schema": "dch"}, "unknown schema 'dch'"),
        ({"blocks": 1, "format": "cvs"}, "did you mean 'csv'"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        synth(out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("out", [".", "notes.txt", "notes.txt/below"])
def test_nothing_is_overwritten(tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"not an empty folder|not a folder"):
        synth(1, tmp_path / out)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
