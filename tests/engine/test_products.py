"""Several products in one file: one budget, one charge, and nothing drawn until none can be refused."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import yaml
from exported import counts, tally

import topdown
from topdown import CheckError, UserError
from topdown.engine.attempt import FromInput

WARDS = [f"w{number}" for number in range(6)]
LEDGER = {"privacy.ledger": {"path": "ledger.db", "limit": {"rho": 3}}}


def product(*names, **sections):
    values = {"sex": ["f", "m"], "age": [0, 1, 2], "job": ["none", "paid"]}
    return {
        "input": {"path": "people.csv", "area": "ward"},
        "attributes": {name: values[name] for name in names},
        "tables": {"T": {"by": list(names)}},
        **sections,
    }


@pytest.fixture
def census(tmp_path, monkeypatch):
    """Nobody of age 0 is paid, and w5 is empty."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    age = rng.integers(3, size=300)
    people = {"ward": rng.choice(WARDS[:5], 300), "sex": rng.choice(["f", "m"], 300), "age": age}
    pd.DataFrame(people | {"job": np.where(age, rng.choice(["none", "paid"], 300), "none")}).to_csv(
        "people.csv", index=False
    )
    pd.DataFrame({"ward": WARDS, "beds": [200] * 5 + [0]}).to_csv("areas.csv", index=False)
    return {
        "geography": {
            "path": "areas.csv",
            "area": "ward",
            "levels": {"town": {}, "ward": {"column": "ward"}},
        },
        "privacy": {"rho": 2},
        "products": {
            "first": product("sex", "age"),
            "second": product("age", "job", ties=[{"product": "first", "by": ["age"]}]),
        },
    }


def agree(out):
    first, second = (tally(counts(out / name, "ward"), ["area", "age"]) for name in ("first", "second"))
    return first == second


def draws(out):
    return {path.relative_to(out): path.read_bytes() for path in out.glob("*/measurements/*/*")}


@pytest.mark.slow
def test_products_agree_on_one_charge_and_go_into_one_workbook(census, tmp_path):
    summary = topdown.run(census, "out", overrides=LEDGER)
    assert summary.rho == 2 and [each.rho for each in summary.products.values()] == [1, 1]
    assert agree(tmp_path / "out")
    assert [(each.charge.release, each.charge.rho) for each in topdown.ledger("ledger.db").entries] == [
        ("out", 2)
    ]
    assert {"replay", "ties between products"} <= set(topdown.verify("out", replay=True).checks)
    topdown.export("out", "book.xlsx", format="xlsx", replicates=topdown.replicate("out", "again", runs=2))
    book = openpyxl.load_workbook("book.xlsx")
    assert book.sheetnames == ["Contents", "first T", "second T", "Methods", "Dictionary"]
    assert all(any("margin" in row for row in book[name].values) for name in ("first T", "second T"))
    methods = [row[0] or "" for row in book["Methods"].values]
    assert [text[-3:] for text in methods if text.startswith("Rho")] == [": 2"]
    assert list(topdown.evaluate(census, "out")) == ["first", "second"]
    assert topdown.plan(census).as_dict()["privacy"]["exact"] == summary.statement["exact"]


@pytest.mark.parametrize("budget", [{"rho": 2}, {"epsilon": 3}, {"epsilon": 3, "delta": "1e-6"}])
def test_the_whole_costs_what_was_declared_even_if_one_products_rows_are_homes(census, budget):
    census["privacy"] = budget
    census["products"]["first"]["share"] = "1/5"
    census["products"]["second"] = product("job", constraints=[{"max": {"product": "first", "times": 9}}])
    plan = topdown.plan(census)
    [(unit, declared), *_] = budget.items()
    assert declared - 1e-6 < plan.privacy[unit] <= declared
    unit, times = ("epsilon", 2) if budget == {"epsilon": 3} else ("rho", 4)
    whole, first = (Fraction(each.privacy["exact"][unit]) for each in (plan, plan["first"]))
    assert first * times == whole / 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attributes.job": ["none"]}, "paid"),
        ({"constraints": [{"where": {"job": ["paid"]}, "max": 0}]}, "breaks constraint"),
        ({"ties.0.by": ["job"]}, "does not fit"),
        ({"invariants.ward": ["total"]}, "has noise in them"),
        ({"ties.0.product": "second"}, "unknown earlier product"),
    ],
)
def test_a_refusal_of_the_last_product_comes_before_any_draw(census, tmp_path, change, message):
    overrides = LEDGER | {f"products.second.{key}": value for key, value in change.items()}
    with pytest.raises(UserError, match=f"(?s)product second: .*{message}"):
        topdown.run(census, "out", overrides=overrides)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["areas.csv", "people.csv"]


@pytest.mark.parametrize(("stage", "calls"), [("charge", 1), ("measure", 1), ("tie", 0), ("finish", 1)])
def test_a_stopped_run_is_finished_with_its_draws_and_its_one_charge(
    census, tmp_path, monkeypatch, stage, calls
):
    proper, left = getattr(FromInput, stage), iter(range(calls))

    def stopping(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return proper(*arguments)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(FromInput, stage, stopping)
        topdown.run(census, "out", overrides=LEDGER)
    before = draws(tmp_path / "out")
    assert not list((tmp_path / "out").rglob(".*"))
    if stage == "tie":  # All is drawn, so the input is needed no more.
        (tmp_path / "people.csv").unlink()
    topdown.run(census, "out", overrides=LEDGER | ({"input": None} if stage == "finish" else {}))
    assert before.items() <= draws(tmp_path / "out").items() and agree(tmp_path / "out")
    assert len(topdown.ledger("ledger.db").entries) == 1 and not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_products_are_tied_on_several_workers(census, tmp_path):
    topdown.run(census, "out", workers=2)
    assert agree(tmp_path / "out")


def test_no_product_is_drawn_a_second_time(census, tmp_path):
    topdown.run(census, "out")
    with pytest.raises(
        UserError, match=f"drawn noise on this input already.*--measurements {tmp_path / 'out'},"
    ):
        topdown.run(census, "other")
    with pytest.raises(UserError, match="product first: this pipeline has drawn noise"):
        topdown.run(census, "other", overrides={"products.second.tables.U": {"by": ["job"]}})
    shutil.rmtree("out/second")
    with pytest.raises(UserError, match="second is missing"):
        topdown.run(census, "out", draw_again=True)


def test_measurements_give_other_tables_that_agree_again(census, tmp_path):
    census["privacy"] = {"rho": "1/10"}
    topdown.run(census, "out")
    topdown.run(census, "other", measurements="out", overrides={"postprocess.estimator": "classic"})
    out, other = tmp_path / "out", tmp_path / "other"
    assert draws(out) == draws(other) and agree(other)
    assert not counts(out / "first", "ward").equals(counts(other / "first", "ward"))
    topdown.verify("other")
    shutil.rmtree("other/first")
    shutil.copytree("out/first", "other/first")
    with pytest.raises(CheckError, match="made with another release of first"):
        topdown.verify("other")


def test_with_a_seed_products_repeat_but_share_no_noise(census, tmp_path):
    census["products"]["second"] = census["products"]["first"]
    for out in "out", "other":
        assert not topdown.run(census, out, seed=1).private
    drawn = draws(tmp_path / "out")
    assert drawn == draws(tmp_path / "other") and len(set(drawn.values())) == len(drawn)


def test_a_bound_that_the_noise_leaves_no_way_to_meet_gives_way(census, tmp_path, caplog):
    """The town has exactly 300 people, and the first product about as many, so it cannot have twice that."""
    kept, impossible = {"max": {"product": "first", "times": 9}}, {"min": {"product": "first", "times": 2}}
    second = product("job", invariants={"town": ["total"]}, constraints=[impossible, kept])
    census["products"]["second"] = second
    for _ in range(2):
        topdown.run(census, "out")
    assert "made without a tie or a borrowed bound" in caplog.text
    manifest = json.loads((tmp_path / "out/second/manifest.json").read_bytes())
    assert [list(each.keys() & {"min", "max"}) for each in manifest["pipeline"]["constraints"]] == [["max"]]
    assert counts(tmp_path / "out/second", "town")["count"].sum() == 300
    assert "replay" in topdown.verify("out", replay=True).checks


def test_a_product_obeys_the_constraints_of_one_that_is_tied_to_it(census, tmp_path):
    census["privacy"] = {"rho": "1/100"}
    census["products"]["second"]["constraints"] = [{"max": {"column": "beds"}}]
    for seed in range(3):
        topdown.run(census, f"out{seed}", seed=seed)
        assert agree(tmp_path / f"out{seed}")


def test_stored_products_of_format_1_open_and_are_processed_again(census, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "products-1.zip", "stored")
    assert topdown.verify("stored").rho == 2
    topdown.run(census, "out", measurements="stored", overrides={"input": None})
    assert agree(tmp_path / "out") and draws(tmp_path / "out") == draws(tmp_path / "stored")


def test_an_error_names_its_product_and_its_line(census, tmp_path):
    census["products"]["second"]["tables"]["T"]["by"] = ["height"]
    text = yaml.safe_dump(census, sort_keys=False)
    (tmp_path / "census.yaml").write_text(text)
    line = text[: text.index("- height")].count("\n") - 1
    with pytest.raises(UserError, match=f"product second: census.yaml, line {line}: tables.T: unknown"):
        topdown.plan("census.yaml")


def test_check_lists_what_never_occurs_only_in_public_data(census):
    assert "where" not in str(topdown.check(census))
    census["products"]["second"]["input"]["public"] = True
    printed = str(topdown.check(census)["second"])
    pasted = yaml.safe_load(printed[printed.index("constraints:\n") :])
    assert pasted == {"constraints": [{"where": {"age": [0], "job": ["paid"]}, "max": 0}]}
    census["products"]["second"] |= pasted
    assert "where" not in str(topdown.check(census))


def test_many_zeros_are_dealt_where_a_family_is_too_large_to_fit():
    """Each value has a zero of its own, so the fit would need 900 by 900 numbers for each of 30 districts."""
    wards = pd.DataFrame({"ward": range(60), "district": np.arange(60) // 2})
    levels = {"town": {}, "district": {"column": "district"}, "ward": {"column": "ward"}}
    pipeline = {
        "geography": {"path": wards, "area": "ward", "levels": levels},
        "privacy": {"rho": 1},
        "attributes": {name: {"from": 0, "to": 29} for name in ("born", "lives")},
        "tables": {"T": {"by": ["born", "lives"]}},
    }
    zeros = [{"where": {"born": [k], "lives": [k]}, "max": 0} for k in range(30)]
    assert topdown.plan(pipeline | {"constraints": zeros}).method == "dealt"


def test_other_input_is_not_taken_for_public(census):
    shutil.copy("people.csv", "real.csv")
    census["products"]["second"]["input"]["public"] = True
    assert not topdown.check(census, overrides={"products.second.input.path": "real.csv"})["second"].public


def test_a_tied_products_own_rules_are_refused_before_any_product_is_drawn(tmp_path):
    (tmp_path / "people.csv").write_text("ward,age\nA,1\nA,1\nB,1\nB,2\n")
    (tmp_path / "wards.csv").write_text("ward\nA\nB\n")
    product = {
        "input": {"path": str(tmp_path / "people.csv"), "area": "ward"},
        "attributes": {"age": [1, 2]},
        "tables": {"ages": {"by": ["age"]}},
    }
    conflict = {
        "invariants": {"ward": ["ages"]},
        "constraints": [{"if_any": {"age": [1]}, "then_some": {"age": [2]}}],
        "ties": [{"product": "first", "by": []}],
    }
    levels = {"town": {}, "ward": {"column": "ward"}}
    census = {
        "geography": {"path": str(tmp_path / "wards.csv"), "area": "ward", "levels": levels},
        "privacy": {"rho": 1},
        "products": {"first": product | {"invariants": {"ward": ["total"]}}, "second": product | conflict},
    }
    with pytest.raises(topdown.UserError, match="cannot be met in ward A"):
        topdown.run(census, tmp_path / "out", workers=1)
    assert not list(tmp_path.rglob("measurements"))
