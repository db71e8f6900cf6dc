import numpy as np
import pandas as pd
import pytest
import yaml

import topdown
from topdown.pipeline.model import load_pipeline
from topdown.pipeline.products import load_products
from topdown.release.manifest import public_pipeline
from topdown.us.dhc import RELGQ
from topdown.us.synth import synth

CELL = ["geoid", "gq_type", "voting_age", "hispanic", "race"]


@pytest.fixture(scope="module")
def country(tmp_path_factory):
    return synth(3000, tmp_path_factory.mktemp("dhc"), schema="dhc").parent


@pytest.fixture(scope="module")
def people(country):
    return recoded(pd.read_parquet(country / "detailed.parquet"))


def recoded(rows):
    gq_types = np.repeat(range(8), [18, 6, 3, 1, 5, 1, 2, 6])
    return rows.assign(gq_type=gq_types[rows.relgq], voting_age=1 + (rows.age >= 18))


def test_the_details_add_up_to_the_country_that_the_seed_gives_without_them(people, tmp_path):
    plain = pd.read_parquet(synth(3000, tmp_path).with_name("counts.parquet"))
    assert people.groupby(CELL)["count"].sum().to_dict() == plain.set_index(CELL)["count"].to_dict()
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "areas.parquet",
        "counts.parquet",
        "pipeline.yaml",
    ]


def test_the_pipeline_forbids_the_bureaus_cells_and_nobody_is_in_them(country, people):
    forbidden = np.zeros((42, 116), bool)
    for rule in yaml.safe_load((country / "detailed.yaml").read_text())["constraints"]:
        ages = rule["where"]["age"]
        forbidden[rule["where"]["relgq"], ages["from"] : ages["to"] + 1] = True
    assert forbidden.any(axis=1).sum() == 32 and forbidden.sum() * 2 * 2 * 63 == 322_560
    assert not forbidden[people.relgq, people.age].any()


def test_the_people_are_plausible(people):
    def mean(rows, values):
        return np.average(values[rows], weights=people["count"][rows])

    everybody, label = people.age >= 0, people.relgq.map(lambda code: RELGQ[code].label)
    assert 36 < mean(everybody, people.age) < 43 and 0.48 < mean(everybody, people.sex == 2) < 0.53
    assert 0.33 < mean(people.gq_type == 0, label.str.startswith("Householder")) < 0.43
    assert (
        mean(label == "Nursing facility", people.age) > 70 > 22 > mean(label == "College housing", people.age)
    )
    assert mean(people.age > 85, people.sex == 2) > 0.6
    assert people[people.gq_type > 0].groupby(["geoid", "gq_type"]).relgq.nunique().max() == 1


def test_the_census_file_has_both_pipelines_with_their_own_budgets(tmp_path):
    folder = synth(12, tmp_path, schema="dhc").parent
    products = load_products(folder / "census.yaml", folder)
    together = products.with_shares(products.shares)
    for name, file in {"redistricting": "pipeline.yaml", "detailed": "detailed.yaml"}.items():
        assert public_pipeline(together[name]) == public_pipeline(load_pipeline(folder / file))


@pytest.mark.slow
def test_the_two_releases_agree_in_every_block_and_every_table_is_measured(tmp_path, caplog):
    folder = synth(60, tmp_path, schema="dhc").parent
    for name, out in ("pipeline", "redistricting"), ("detailed", "detailed"):
        topdown.run(folder / f"{name}.yaml", folder / out, workers=1, seed=1)
    first, second = (
        pd.read_parquet(folder / out / "counts" / "block.parquet") for out in ("redistricting", "detailed")
    )
    cell = ["area", *CELL[1:]]
    assert recoded(second).groupby(cell)["count"].sum().to_dict() == first.set_index(cell)["count"].to_dict()
    assert "Nothing measures" not in caplog.text
