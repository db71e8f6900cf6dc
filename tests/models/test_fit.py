"""Regressions agree with ordinary ones at a huge budget, and spend what they say, once."""

import hashlib
import json
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import topdown
from topdown.cli import main
from topdown.models.learner import RegressionLearner
from topdown.models.settings import SCALING_EPOCHS
from topdown.privacy import ledger
from topdown.privacy.gradients import clipped_sum
from topdown.privacy.mechanisms import Gaussian

ROOT = Path(__file__).parents[2]
PEOPLE = pd.read_csv(ROOT / "examples/models/people.csv")
TERMS = np.column_stack(
    [np.ones(len(PEOPLE)), PEOPLE["age"], *(PEOPLE["education"] == each for each in ("secondary", "degree"))]
)
QUICK = {"training": {"epochs": 2, "batches": 3}}


def fit(out, seed=None, input=PEOPLE, **overrides):
    return topdown.fit(
        ROOT / "examples/models/pension.yaml", out, overrides=overrides, input=input, seed=seed
    )


def estimates(fitted):
    return fitted.coefficients.query("category != 'basic'")["coefficient"].to_numpy()


def test_a_logistic_model_at_a_huge_budget_is_the_maximum_likelihood_one(tmp_path):
    sign = np.where(PEOPLE["pension"] == "yes", 1, -1)
    best = minimize(lambda weights: np.logaddexp(0, -sign * (TERMS @ weights)).sum(), np.zeros(4)).x
    assert estimates(fit(tmp_path / "out", 1, privacy={"rho": 10**6})) == pytest.approx(best, rel=0.02)


def test_a_linear_model_at_a_huge_budget_is_least_squares_on_the_clipped_values(tmp_path):
    outcome = {"column": "pay", "number": {"from": 0, "to": 50_000}}
    best = np.linalg.lstsq(TERMS, PEOPLE["pay"].clip(0, 50_000))[0]
    fitted = fit(tmp_path / "out", 1, privacy={"rho": 10**6}, outcome=outcome)
    assert estimates(fitted) == pytest.approx(best, rel=0.02)


@pytest.mark.parametrize("ends", [(0, 500_000), (-(10**12), 10**15)])
@pytest.mark.parametrize(
    ("privacy", "error"), [({"rho": 10**6}, 0.01), ({"epsilon": 1, "delta": "1e-6"}, 0.15)]
)
def test_numbers_that_fill_little_of_their_ranges_are_fitted_as_well(tmp_path, ends, privacy, error):
    rng, wide = np.random.default_rng(0), {"number": dict(zip(("from", "to"), ends, strict=True))}
    people = pd.DataFrame({"pay": rng.lognormal(10, 0.5, 5000), "year": rng.integers(2015, 2025, 5000)})
    people["spend"] = 0.3 * people["pay"] + 900 * (people["year"] - 2000) + rng.normal(0, 2000, 5000)
    model = {"outcome": {"column": "spend", **wide}, "predictors": {"pay": wide, "year": wide}}
    fitted = topdown.fit(model | {"privacy": privacy}, tmp_path / "out", input=people, seed=1)
    best = np.linalg.lstsq(np.column_stack([np.ones(5000), people[["pay", "year"]]]), people["spend"])[0]
    assert estimates(fitted) == pytest.approx(best, rel=error)


@pytest.mark.parametrize("seed", range(3))
def test_a_number_that_nearly_all_records_share_is_not_scaled_to_that_value(tmp_path, seed):
    rng = np.random.default_rng(seed)
    people = pd.DataFrame({"x": np.where(rng.random(5000) < 0.05, rng.uniform(0, 100, 5000), 7)})
    number = {"number": {"from": 0, "to": 100}}
    model = {"outcome": {"column": "y", **number}, "predictors": {"x": number}, "privacy": {"rho": "1/40"}}
    fitted = topdown.fit(model, tmp_path / "out", input=people.assign(y=people["x"] / 2), seed=seed)
    assert estimates(fitted)[1] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("seed", range(10))
def test_no_gradient_however_wild_adds_more_than_the_reach(seed):
    class Wild:
        def gradients(self, records):
            return records

    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(50, 7)) * 10.0 ** rng.integers(-3, 300, (50, 1))
    rows[rng.integers(50), rng.integers(7, size=2)] = np.nan, -np.inf
    with np.errstate(all="ignore"):
        whole = clipped_sum(Wild(), rows, 1000)
        changes = [whole - clipped_sum(Wild(), np.delete(rows, k, 0), 1000) for k in range(50)]
    assert 990**2 < max(int(each @ each) for each in changes) <= 1000**2


@pytest.mark.parametrize(("neighbours", "reaches"), [("replace", 2), ("add-remove", 1)])
def test_each_epoch_uses_each_record_once_and_the_noise_spends_the_budget(
    tmp_path, monkeypatch, neighbours, reaches
):
    variances, seen = [], []
    draw, gradients = Gaussian.draw, RegressionLearner.gradients
    monkeypatch.setattr(
        Gaussian, "draw", lambda self, *rest: variances.append(self.parameter) or draw(self, *rest)
    )
    monkeypatch.setattr(
        RegressionLearner, "gradients", lambda self, rows: seen.append(len(rows)) or gradients(self, rows)
    )
    fit(tmp_path / "out", **{"privacy": {"rho": "1/3", "neighbours": neighbours}}, **QUICK)
    assert len(variances) == 3 * (SCALING_EPOCHS + 2) and sum(seen) == (SCALING_EPOCHS + 2) * len(PEOPLE)
    assert sum((reaches * 2**16) ** 2 / (2 * each) for each in variances[::3]) == Fraction(1, 3)


def test_an_interrupted_fit_is_charged_once_and_a_finished_one_is_never_drawn_again(tmp_path, monkeypatch):
    settings = {
        "privacy": {"rho": 1, "ledger": {"path": tmp_path / "ledger", "limit": {"rho": "3/2"}}},
        **QUICK,
    }
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RegressionLearner, "coefficients", lambda self: 1 / 0)
        fit(tmp_path / "out", **settings)
    assert not any((tmp_path / "out").iterdir())
    first, again = fit(tmp_path / "out", **settings), fit(tmp_path / "out", **settings)
    assert first.coefficients.equals(again.coefficients) and topdown.ledger(tmp_path / "ledger").spent == 1
    with pytest.raises(topdown.UserError, match=r"only 0\.5 is left"):
        fit(tmp_path / "other", **settings)
    with pytest.raises(topdown.UserError, match="holds another model"):
        fit(tmp_path / "out", **QUICK)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ledger", "out"]


def test_a_fit_that_an_earlier_version_began_keeps_its_charge(tmp_path):
    token, private = b"/\0" * 8, tmp_path / ".out.topdown-fit"
    private.mkdir()
    (private / "fit-1").write_bytes(token)
    run_id = hashlib.sha256(token + bytes(tmp_path / "out")).hexdigest()[:32]
    terms = ledger.Terms(tmp_path / "ledger", "rho", Fraction(1))
    ledger.charge(terms, ledger.Charge(run_id, "out", Fraction(1), None, "replace"))
    fit(tmp_path / "out", privacy={"rho": 1, "ledger": {"path": terms.path, "limit": {"rho": 1}}}, **QUICK)
    assert len(ledger.read(terms.path).entries) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ledger", "out"]


def test_the_command_writes_a_statement_and_nothing_of_the_input(tmp_path, capsys):
    model = ROOT / "examples/models/pension.yaml"
    assert main(["fit", str(model), "--out", str(tmp_path / "out"), "--set", "training.epochs=1"]) == 0
    files = {path.name: " ".join(path.read_text().split()) for path in (tmp_path / "out").iterdir()}
    assert set(files) == {"model.json", "coefficients.csv", "methods.txt"}
    for text in " ".join(capsys.readouterr().out.split()), files["methods.txt"]:
        assert "epsilon 1 at delta 1e-06" in text and "no standard errors" in text
    assert "people.csv" not in files["model.json"] and json.loads(files["model.json"])["private"]


def test_a_seeded_fit_repeats_and_is_marked_and_for_its_owner_alone(tmp_path):
    first, second = (fit(tmp_path / name, 3, **QUICK) for name in "ab")
    assert first.coefficients.equals(second.coefficients) and "NOT PRIVATE" in str(first)
    assert (tmp_path / "a").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": PEOPLE.assign(age=PEOPLE["age"].where(PEOPLE.index != 5))}, "age.* is missing"),
        ({"input": PEOPLE.replace("degree", "doctorate")}, "unknown value of education"),
        ({"privacy.delta": None}, "give delta"),
        ({"outcome.event": ["maybe"]}, "unknown category"),
        ({"predictors.pension": {"categories": ["no", "yes"]}}, "is a predictor too"),
    ],
)
def test_a_bad_model_or_record_is_refused_and_leaves_nothing(tmp_path, change, message):
    limited = {"privacy.ledger": {"path": tmp_path / "ledger", "limit": {"rho": 9}}}
    with pytest.raises(topdown.UserError, match=message):
        fit(tmp_path / "out", **limited, **change)
    assert not any(tmp_path.iterdir())


def test_a_stored_model_of_format_1_opens(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/model-1", tmp_path / "out")
    stored = json.loads((tmp_path / "out/model.json").read_text())["coefficients"]
    opened = topdown.fit(ROOT / "examples/models/pension.yaml", tmp_path / "out", overrides={"input": None})
    assert opened.coefficients.to_dict("records") == stored


def test_a_second_fit_must_be_meant_and_changed_records_get_no_old_model(tmp_path):
    first = fit(tmp_path / "out", **QUICK)
    with pytest.raises(topdown.UserError, match=r"drawn noise on this input already.*--draw-again"):
        fit(tmp_path / "second", input=PEOPLE[::-1], training={"epochs": 1})
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert fit(tmp_path / "out", input=PEOPLE[::-1], **QUICK).coefficients.equals(first.coefficients)
    with pytest.raises(topdown.UserError, match="input has changed"):
        fit(tmp_path / "out", input=PEOPLE[1:], **QUICK)
    model = ROOT / "examples/models/pension.yaml"
    assert topdown.fit(model, tmp_path / "meant", overrides=QUICK, draw_again=True).private
