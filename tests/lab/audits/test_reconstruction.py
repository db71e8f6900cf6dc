"""Rebuilding records from margins, and the rates that the audit reports."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from worlds import make_world

from topdown import UserError
from topdown.cli.entry import main
from topdown.common.arrays import Counts
from topdown.inputs.geography import read_geography
from topdown.lab.audits.reconstruction import audit_reconstruction
from topdown.lab.evaluation.attack import Attack, Resolution, default_margins
from topdown.pipeline.model import load_pipeline

TINY = {
    "input": {"area": "id", "count": "n"},
    "geography": {"area": "id", "levels": {"all": {}, "block": {"prefix": 1}}},
    "attributes": {"a": [0, 1], "b": [0, 1]},
    "queries": {"a": ["a"], "detailed": ["a", "b"]},
    "privacy": {"rho": 1},
}


@pytest.fixture
def world():
    return make_world(np.random.default_rng(4), mean=0.6)


def test_rates_agree_with_a_count_by_hand():
    pipeline = load_pipeline(TINY, geography=pd.DataFrame({"id": ["x", "y"]}))
    # x holds three people in cell 0 and one in cell 1, and y one in cell 3, who is published in cell 2.
    truth = Counts(np.array([0, 0, 1]), np.array([0, 1, 3]), np.array([3, 1, 1]))
    published = truth._replace(cells=np.array([0, 1, 2]))
    attack = Attack(Resolution.of(pipeline), read_geography(pipeline), 0)
    assert attack.match_rates(truth, published, attack.rebuilt(published)) == {
        "match_rate": 4 / 5,
        "unique_match_rate": 1 / 2,
        "unique_precision": 1 / 2,
        "baseline_match_rate": 3 / 5,  # The parent's shares give x the cells 0, 0, 1, 2 and y the cell 0.
        "baseline_unique_match_rate": 1 / 2,
        "full_table_match_rate": 4 / 5,
        "full_table_unique_match_rate": 1 / 2,
    }


def test_exact_tables_give_records_away_and_noise_takes_them_back(world):
    audit = audit_reconstruction(world.settings, **world.frames, epsilons=[10**5, 0.1], replicates=1)
    exact, huge, own, small = audit.rates.itertuples()
    assert exact.epsilon == math.inf and exact.match_rate > exact.baseline_match_rate + 0.1
    assert huge[2:] == exact[2:]
    assert exact.match_rate > own.match_rate > small.match_rate
    assert str(audit).startswith("CONFIDENTIAL")


@pytest.mark.parametrize("privacy", [{"epsilon": 2}, {"epsilon": 2, "neighbours": "local"}])
def test_a_detailed_margin_rebuilds_the_whole_table_in_any_model(world, privacy):
    world.settings["privacy"], world.settings["input"]["public"] = privacy, True
    audit = audit_reconstruction(
        world.settings, **world.frames, margins=["abc"], epsilons=[1], replicates=1, areas=5
    )
    assert list(audit.rates["epsilon"]) == [math.inf, 2, 1] and audit.areas == 5
    assert audit.rates["match_rate"].equals(audit.rates["full_table_match_rate"])
    assert "CONFIDENTIAL" not in str(audit)


def test_default_margins_are_the_widest_short_of_full_detail(world):
    assert set(default_margins(load_pipeline(world.settings))) == {("a", "b"), ("a", "c"), ("b", "c")}


def test_the_command_copes_with_an_empty_input_and_writes_nothing(tmp_path, capsys):
    files = {"p.yaml": json.dumps(TINY), "people.csv": "id,a,b,n\n", "areas.csv": "id\nx\ny\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    settings = [
        "input.path=people.csv",
        "geography.path=areas.csv",
        "privacy.ledger={path: l, limit: {rho: 1}}",
    ]
    arguments = [*(f"--set={each}" for each in settings), "--margin", "a", "b", "--epsilon", "--replicates=1"]
    assert main(["audit", "reconstruction", str(tmp_path / "p.yaml"), *arguments]) == 0
    assert "from: a by b" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == set(files)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"margins": ["z"]}, "name a query"), ({"epsilons": [0]}, "epsilon"), ({"replicates": 0}, "at least 1")],
)
def test_bad_options_are_refused(world, options, message):
    with pytest.raises(UserError, match=message):
        audit_reconstruction(world.settings, **world.frames, **options)
