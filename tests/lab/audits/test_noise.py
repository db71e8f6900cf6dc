"""The noise audit passes the real measuring stage, and catches faults planted in it."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from topdown import UserError
from topdown.cli.entry import main
from topdown.engine import storage
from topdown.inputs import households
from topdown.lab.audits.noise import audit_noise
from topdown.privacy import mechanisms, randomness, samplers
from topdown.privacy.measure import InputRows
from topdown.privacy.sensitivity import ProtectedUnit, Sensitivity
from topdown.release import measurements

MEDIANS = {"attribute": "age", "levels": ["block"], "share": "1/2"}
MODELS = {
    "gaussian": {"privacy": {"rho": "1/2"}},
    "geometric": {"privacy": {"epsilon": 2}},
    "add-remove": {"privacy": {"rho": "1/2", "neighbours": "add-remove", "records_per_person": 3}},
    "medians": {"privacy": {"epsilon": 3}, "medians": MEDIANS},
    "randomised-response": {"privacy": {"epsilon": 1, "neighbours": "local"}},
    "rappor": {"privacy": {"epsilon": 1, "neighbours": "local", "mechanism": "rappor"}},
}
SUMS = {"pay": {"from": 0, "to": 900, "by": ["age"], "levels": ["block"], "share": "4/5"}}
OTHER_FILE = {"path": "absent.csv", "key": "home"}
MEMBERS = {"path": "absent.csv", "area": "id", "members": OTHER_FILE}
HOUSEHOLDS = {"path": "absent.csv", "area": "id", "households": OTHER_FILE | {"max_persons": 2}}
JOINS_AND_SUMS = {
    "sum": {"privacy": {"rho": "1/2"}, "sums": SUMS},
    "pure sum": {"privacy": {"epsilon": 2, "neighbours": "add-remove"}, "sums": SUMS},
    "households": {"privacy": {"rho": 1}, "input": MEMBERS, "sums": SUMS},
    "members": {"privacy": {"rho": 1}, "input": HOUSEHOLDS},
    "whole households": {"privacy": {"rho": "1/2", "protect": "household"}, "input": HOUSEHOLDS},
    "wide": {
        "privacy": {"rho": "1/2"},
        "attributes": {"age": [0, 1, 2]} | dict.fromkeys("abcdefgh", range(30)),
    },
}


def pipeline(model):
    return {
        "input": {"path": "absent.csv", "area": "id"},
        "geography": {
            "path": "absent.csv",
            "area": "id",
            "levels": {"tract": {"prefix": 1}, "block": {"prefix": 2}},
        },
        "attributes": {"age": [0, 1, 2]},
        "queries": {"total": [], "detailed": ["age"]},
        **(MODELS | JOINS_AND_SUMS)[model],
    }


def audit(model="gaussian"):
    return audit_noise(pipeline(model), trials=3000)


def culprits(result):
    assert not result.passed and "DISPROVED" in str(result)
    return set(result.bounds.query("lower_bound > claim")["attack"])


@pytest.fixture(autouse=True)
def repeatable_keys(monkeypatch):
    rng = np.random.default_rng(1)
    monkeypatch.setattr(randomness, "secrets", SimpleNamespace(token_bytes=rng.bytes))


@pytest.fixture
def plant(monkeypatch):
    """Put `fault(true table, noise)` in the place of the sum of the two."""

    def plant(fault):
        def faulty(noise, table, stream):
            return fault(
                table,
                samplers.gaussian(noise.parameter, table.size, stream).reshape(table.shape).astype(np.int64),
            )

        monkeypatch.setattr(mechanisms.Gaussian, "draw", faulty)

    return plant


@pytest.mark.parametrize("model", MODELS | JOINS_AND_SUMS)
def test_the_real_stage_passes_with_bounds_that_are_not_trivial(model):
    result = audit(model)
    epsilon, rho = result.bounds[:2].itertuples()
    assert result.passed and result.trials == 3000
    assert 0.3 < epsilon.lower_bound < epsilon.claim
    assert rho.claim / 20 < rho.lower_bound < rho.claim


@pytest.mark.parametrize("model", MODELS)
def test_half_the_noise_is_caught(model, monkeypatch):
    factors = {"Gaussian": (1, 4), "Geometric": (1, 2)} if model != "medians" else {"Median": (4, 1)}
    factors |= {"RandomisedResponse": (2, 1), "Rappor": (2, 1)}

    def weakened(draw, times, over):
        return lambda noise, *rest: draw(replace(noise, parameter=noise.parameter * times / over), *rest)

    for name, factor in factors.items():
        mechanism = getattr(mechanisms, name)
        monkeypatch.setattr(mechanism, "draw", weakened(mechanism.draw, *factor))
    assert "likelihood ratio" in culprits(audit(model))


def test_a_sensitivity_that_forgets_the_records_per_person_is_caught(monkeypatch):
    monkeypatch.setattr(ProtectedUnit, "sensitivity", lambda *query: Sensitivity(1, 1))
    storage._design.cache_clear()
    try:
        assert culprits(audit("add-remove"))
    finally:
        storage._design.cache_clear()


@pytest.mark.parametrize("model", ["members", "whole households"])
def test_a_join_that_passes_its_cap_is_caught(model, monkeypatch):
    monkeypatch.setattr(households._Matches, "_kept", lambda self, cap: np.ones(len(self.homes), bool))
    assert "likelihood ratio" in culprits(audit(model))


@pytest.mark.parametrize("model", ["sum", "pure sum", "households"])
def test_a_sum_that_is_not_clipped_is_caught(model, monkeypatch):
    def unclipped(rows, amount):
        return rows.counts._replace(counts=rows.counts.counts * (rows.amounts[amount.name] - amount.centre))

    monkeypatch.setattr(InputRows, "weighted", unclipped)
    assert "sum of pay" in set(audit(model).bounds.query("lower_bound > claim")["query"])


def test_an_empty_area_without_noise_is_caught(plant):
    plant(lambda table, noise: table + noise * table.any(axis=1, keepdims=True))
    assert "no noise where nobody lives" in culprits(audit())


def test_an_area_left_out_of_the_measurements_is_caught(monkeypatch, tmp_path, capsys):
    encode = measurements.encode_rows
    monkeypatch.setattr(
        measurements,
        "encode_rows",
        lambda columns, **options: encode({name: rows[1:] for name, rows in columns.items()}, **options),
    )
    (tmp_path / "p.yaml").write_text(json.dumps(pipeline("gaussian")))
    assert main(["audit", "noise", str(tmp_path / "p.yaml"), "--trials", "100"]) == 1
    assert "leaves out some area" in capsys.readouterr().err


def test_noise_shared_between_areas_is_caught(plant):
    plant(lambda table, noise: table + noise[np.arange(len(noise)) // 2])
    assert "noise shared between siblings" in culprits(audit())


def test_noise_shared_between_cells_is_caught(plant):
    plant(lambda table, noise: table + noise[:, :1])
    assert "noise shared between cells" in culprits(audit())


def test_a_key_that_is_the_same_in_every_run_is_caught(monkeypatch):
    opened = randomness.Stream.open
    monkeypatch.setattr(randomness.Stream, "open", lambda seed, *ids: opened(0, *ids))
    assert "noise shared between runs" in culprits(audit())


def test_a_key_that_is_the_same_in_every_batch_is_caught(monkeypatch, tmp_path, capsys):
    opened = randomness.Stream.open
    monkeypatch.setattr(randomness.Stream, "open", lambda seed, *ids: opened(0))
    (tmp_path / "p.yaml").write_text(json.dumps(pipeline("gaussian")))
    assert main(["audit", "noise", str(tmp_path / "p.yaml"), "--trials", "400"]) == 1
    assert "noise shared between batches" in capsys.readouterr().out


def test_the_command_reads_no_input_and_charges_no_ledger(tmp_path, capsys):
    (tmp_path / "p.yaml").write_text(
        json.dumps({**pipeline("gaussian"), "invariants": {"block": ["detailed"]}})
    )
    ledger = "privacy.ledger={path: ledger.db, limit: {rho: 1}}"
    assert main(["audit", "noise", str(tmp_path / "p.yaml"), "--trials", "400", "--set", ledger]) == 0
    assert "0 of 4 disproved" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["p.yaml"]


@pytest.mark.parametrize("trials", [0, 10**7])
def test_a_useless_number_of_trials_is_refused(trials):
    with pytest.raises(UserError, match="trials must be from 100"):
        audit_noise(pipeline("gaussian"), trials=trials)
