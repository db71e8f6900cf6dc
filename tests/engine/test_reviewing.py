import json

import pandas as pd
import pytest

from topdown import UserError, plan, run, tabulate
from topdown.release.determination import determined
from topdown.release.reader import Release

FRAMES = {
    "input": pd.DataFrame({"id": ["1", "2"] * 20, "age": ["child", "adult"] * 20, "job": ["no", "yes"] * 20}),
    "geography": pd.DataFrame({"id": ["1", "2"]}),
}
SETTINGS = {
    "input": {"area": "id"},
    "geography": {"area": "id", "levels": {"country": {}, "ward": {"prefix": 1}}},
    "attributes": {"age": ["child", "adult"], "job": ["no", "yes"]},
    "queries": {"age": ["age"], "job": ["job"]},
    "privacy": {"rho": 10},
    "tables": {"T": {"by": ["age", "job"], "geographies": ["country"]}},
}


# Ward 1 has only children, none with a job, and ward 2 has only adults, all with one.
BY_TABLES = {key: value for key, value in SETTINGS.items() if key != "queries"} | {"privacy": {"rho": 1000}}
IN_COUNTRY = {"tables": {"T": {"by": ["age"], "geographies": ["country"]}}}
IN_WARDS = {"tables": {"T": {"by": ["job"]}}}


def made(out, settings, **frames):
    run(settings, out, **FRAMES | frames, workers=1, seed=1)
    return out


def refused(out, settings, message):
    with pytest.raises(UserError, match=message):
        plan(settings, geography=FRAMES["geography"])
    with pytest.raises(UserError, match=message):
        made(out, settings)
    assert not out.exists()


def shown(release, place, by):
    return determined(Release.open(release)).support(by, {}, place).complete


def as_version_1(release, *dropped):
    path = release / "manifest.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in stored.items() if k not in ("determination", *dropped)}))
    return release


@pytest.fixture(scope="module")
def coarse(tmp_path_factory):
    """A release that guesses the ages in its wards."""
    return made(tmp_path_factory.mktemp("releases") / "coarse", BY_TABLES | IN_COUNTRY)


def test_an_unmeasured_table_is_named_and_left_empty(tmp_path, caplog):
    assert not shown(made(tmp_path / "out", SETTINGS), "country", ["age", "job"])
    assert "The table T is not determined for country" in caplog.text
    assert "Add a query by [age, job]." in caplog.text


def test_a_table_that_clipping_would_swamp_is_refused(tmp_path):
    wide = {"attributes": SETTINGS["attributes"] | {"job": ["no", "yes", *map(str, range(98))]}}
    wide |= {"queries": {"detail": ["age", "job"]}, "privacy": {"epsilon": 1}}
    refused(tmp_path / "out", SETTINGS | wide | IN_COUNTRY, r"tables.T: .* Add a query by \[age\]")


def test_a_tie_or_a_bound_that_would_hold_measurements_to_a_guess_is_refused(tmp_path, coarse):
    tie = {"ties": [{"release": coarse, "by": ["age"]}]}
    adults = {"where": {"age": ["adult"]}}
    bound = {"constraints": [adults | {"min": {"release": coarse, **adults}}]}
    cause = "which takes age from a release that did not measure it below the level country"
    refused(tmp_path / "out", BY_TABLES | IN_WARDS | tie, f"tables.T: .* tie 1, {cause}")
    refused(tmp_path / "out", BY_TABLES | IN_WARDS | bound, f"tables.T: .* min of constraint 1 .*, {cause}")
    refused(tmp_path / "out", SETTINGS | {"tables": {}} | tie, "queries.age: its figures for ward")


def test_a_guess_stays_one_through_a_chain_of_ties_and_through_reprocessing(tmp_path, coarse):
    tied = BY_TABLES | {"ties": [{"release": coarse, "by": ["age"]}]}
    second = made(tmp_path / "second", tied)
    run(tied, tmp_path / "again", measurements=second, workers=1)
    for release in second, tmp_path / "again":
        assert tabulate(release, "country", ["age", "job"])["count"].tolist() == [20, 20]
        assert shown(release, "ward", []) and not shown(release, "ward", ["age"])
    third = BY_TABLES | IN_WARDS | {"ties": [{"release": second, "by": ["age"]}]}
    refused(tmp_path / "third", third, "overruled by tie 1")


def test_measurements_are_used_again_whichever_queries_were_chosen_for_them(tmp_path):
    chosen = {"queries": {"total": [], "T": ["job"], "both": ["age", "job"]}}
    first = made(tmp_path / "first", BY_TABLES | IN_WARDS | chosen)
    run(BY_TABLES | IN_WARDS, tmp_path / "again", measurements=first, workers=1)
    assert shown(tmp_path / "again", "ward", ["age", "job"])


def test_a_top_table_that_the_rules_alone_gave_determines_only_the_invariants(tmp_path):
    release = Release.open(made(tmp_path / "out", SETTINGS | {"invariants": {"country": ["age"]}}))
    assert determined(release).support(["job"], {}, "country").complete
    release.manifest["fallbacks"] = {"invariants_only": 1}
    assert determined(release).support(["age"], {}, "country").complete
    assert "the rules alone" in determined(release).support(["job"], {}, "country").reason


def test_an_older_release_is_judged_by_the_sources_beside_it(coarse):
    tied = made(coarse.with_name("tied"), BY_TABLES | {"ties": [{"release": coarse, "by": ["age"]}]})
    as_version_1(tied, "tied_parts")
    assert shown(tied, "country", ["age", "job"]) and not shown(tied, "ward", ["age"])


def test_a_tie_of_heads_alone_leaves_the_persons_to_be_measured(tmp_path):
    heads = pd.DataFrame({"id": ["1", "2"] * 20, "age": "adult", "job": ["no", "no", "yes", "yes"] * 10})
    persons = pd.concat([heads, *[heads[heads.job == "no"].assign(age="child")] * 4])
    homes = made(tmp_path / "homes", BY_TABLES | IN_WARDS, input=heads)
    tie = {"ties": [{"release": homes, "by": ["job"], "head": {"age": ["adult"]}}]}
    out = made(tmp_path / "out", BY_TABLES | IN_WARDS | tie, input=persons)
    assert tabulate(out, "ward", "job")["count"].tolist() == [50, 10, 50, 10]
    unmeasured = made(tmp_path / "totals", BY_TABLES | tie | {"queries": {"total": []}}, input=persons)
    assert not shown(unmeasured, "ward", ["job"])


def test_classic_takes_from_the_children_what_a_parent_does_not_measure(tmp_path):
    split = {"country": {"weight": 1, "queries": {"age": 1}}, "ward": 1}
    classic = {"privacy": {"rho": 1000, "split": split}, "postprocess": {"estimator": "classic"}}
    out = made(
        tmp_path / "out", SETTINGS | classic, input=FRAMES["input"].assign(job=["no"] * 37 + ["yes"] * 3)
    )
    assert tabulate(out, "country", "job")["count"].tolist() == [37, 3]
    as_version_1(out)
    assert shown(out, "country", ["age"]) and shown(out, "ward", [])
    assert not shown(out, "country", ["job"]) and not shown(out, "ward", ["age"])


def test_an_invariant_that_a_tie_fixes_must_be_exact_in_its_source(tmp_path):
    exact, noisy = BY_TABLES | {"invariants": {"country": ["total"]}}, BY_TABLES
    for name, settings in ("exact", exact), ("noisy", noisy):
        made(tmp_path / name, settings)
    tie = {"release": tmp_path / "noisy", "by": ["age"]}
    refused(tmp_path / "out", exact | {"ties": [tie]}, "invariant total of country cannot be met: tie 1")
    made(tmp_path / "heads", exact | {"ties": [tie | {"head": {"job": ["yes"]}}]})
    tie["release"] = tmp_path / "exact"
    assert tabulate(made(tmp_path / "out", exact | {"ties": [tie]}), "country")["count"].tolist() == [40]
    lower = {"ties": [tie], "invariants": {"ward": ["total"]}}
    refused(tmp_path / "lower", BY_TABLES | lower, "invariant total of ward cannot be met: tie 1")
