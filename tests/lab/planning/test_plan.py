import json
import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import yaml
from least_squares import add_places
from worlds import make_world, random_split

from topdown import UserError, run
from topdown.cli.entry import main
from topdown.lab.planning.plan import plan
from topdown.privacy.accounting import epsilon_for
from topdown.publish.groups import Groups
from topdown.publish.inference.unbiased import Unbiased


@pytest.fixture
def world():
    rng = np.random.default_rng(4)
    world = make_world(rng, shape=(3, 2))
    add_places(world, rng)
    return world


def planned(world, overrides=None, **options):
    return plan(world.settings, overrides=overrides, geography=world.areas, **options)


def row(result, level, query):
    return next(each for each in result.queries if (each.level, each.query) == (level, query))


def written(world, folder):
    """A pipeline file whose input does not exist."""
    world.areas.to_csv(folder / "areas.csv", index=False)
    world.settings["geography"]["path"], world.settings["input"]["path"] = "areas.csv", "absent.csv"
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(world.settings, sort_keys=False))
    return str(folder / "pipeline.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{"rho": "1/2"}, {"epsilon": 8}])
@pytest.mark.parametrize("align", [False, True])
def test_standard_errors_match_simulation_on_an_uneven_tree_with_invariants(privacy, align, tmp_path):
    rng = np.random.default_rng(11)
    world = make_world(rng, shape=(3, 2))
    world.settings["privacy"] = dict(privacy)
    random_split(world, rng)
    add_places(world, rng, align)
    world.bound({"a": [2]}, rng)
    world.settings["invariants"] = {"level0": ["b"], "level2" if align else "level1": ["total"]}
    result = planned(world)
    # Copies of the country, side by side, are independent replicates.
    copies, size = 600, len(world.areas)
    world.areas = world.areas.loc[np.tile(np.arange(size), copies)].reset_index(drop=True)
    for name in "id", "place":
        world.areas[name] = [f"{k // size:03}" for k in world.areas.index] + world.areas[name]
    world.truth = np.tile(world.truth, (copies, 1, 1))
    for level in world.settings["geography"]["levels"].values():
        level["prefix"] += 3
    simulator = world.simulator()
    for name in [*world.levels, "place"]:
        for query in "total", "band":
            stated = (
                result.overlays[0].std_errors[query]
                if name == "place"
                else row(result, name, query).std_error
            )
            squares = np.square(errors(simulator, name, query, tmp_path)).reshape(copies, -1).mean(axis=1)
            assert abs(squares.mean() - stated**2) <= 4 * squares.std() / copies**0.5, (name, query)


def errors(simulator, name, query, folder):
    pipeline, geography = simulator.design.pipeline, simulator.batched.geography
    groups, margin = Groups.named(geography, name), pipeline.cells.margin(pipeline.queries[query])
    found = Unbiased.of(simulator.design, simulator.batched, simulator.measured(0), groups, margin, folder)
    truth = groups.members @ simulator.levels[-1].margin(len(geography.table), margin.index, margin.size)
    return found.read(slice(None))[0] - truth


def test_json_agrees_with_the_manifest_and_needs_no_input(world, tmp_path, capsys):
    world.settings["privacy"]["split"] = {"level0": 0, "level1": 1, "level2": 3}
    run(world.settings, tmp_path / "release", **world.frames, workers=1)
    manifest = json.loads((tmp_path / "release" / "manifest.json").read_text())
    assert main(["plan", written(world, tmp_path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["privacy"] == manifest["privacy"]
    measured = [each for each in shown["queries"] if each["variance"] is not None]
    assert [{key: each[key] for key in manifest["queries"][0]} for each in measured] == manifest["queries"]
    assert len(shown["queries"]) == 3 * len(world.settings["queries"])
    assert all(0 < each["std_error"] ** 2 < (each["variance"] or math.inf) for each in shown["queries"])
    assert sum(each["share"] for each in measured) == pytest.approx(1)


def test_the_tables_name_every_level_overlay_and_query_and_obey_no_control_character(world, tmp_path, capsys):
    world.settings["queries"]["\x1b[2Jwipe"] = ["a"]
    assert main(["plan", written(world, tmp_path), "--set", "privacy.rho=2", "--group", "3"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"query +level0 +level1 +level2 +place\n.*\ntotal( +[\d.]+){4}\n", text)
    assert re.search(r"3 people change at once +18 ", text)
    assert "\x1b" not in text and "wipe" in text and text.startswith("Nothing needs attention.")


def test_partial_losses_are_those_of_the_2020_certificates():
    losses = plan(Path(__file__).parents[3] / "pipeline.yaml").losses
    assert [round(each.epsilon, 2) for each in losses.attributes.values()] == [7.24, 7.57, 10.04, 10.08]
    within = [losses.within[level].epsilon for level in ("state", "county", "tract", "block_group")]
    assert np.round(within, 2).tolist() == [13.05, 11.70, 9.38, 2.93]
    assert losses.within["nation"] is None  # The states' totals show a move between them.


def test_a_change_of_neighbours_doubles_or_halves_the_loss(world):
    adding = planned(world, {"privacy.neighbours": "add-remove"}).losses
    assert (adding.neighbours["add-remove"].rho, adding.neighbours["replace"].rho) == (0.5, 1)
    assert adding.attributes["a"].rho == pytest.approx(3 / 5)  # It is in three of the five queries.
    exact = planned(world, {"invariants.level0": ["b"]}).losses
    assert exact.neighbours["add-remove"] is None and exact.attributes["b"] is None
    assert exact.neighbours["add-remove-without-invariants"].rho == 0.25


def test_the_curve_and_the_groups_under_both_kinds_of_budget(world):
    losses = planned(world).losses
    assert losses.groups[4].rho == 8
    for point in losses.curve:
        assert point["epsilon"] == pytest.approx(float(epsilon_for(Fraction(1, 2), Fraction(point["delta"]))))
    pure = planned(world, {"privacy": {"epsilon": 3}}).losses
    assert pure.groups[4].epsilon == 12 and pure.curve[-1] == {"delta": 0, "epsilon": 3}
    assert pure.curve[0]["epsilon"] == pytest.approx(float(epsilon_for(Fraction(3, 10), Fraction(1, 1000))))


def test_budget_on_an_invariant_or_on_a_level_above_one_is_wasted(world):
    result = planned(world, {"invariants.level1": ["b"]})
    wasted = [text.split(" gets")[0] for text in result.warnings]
    assert wasted == ["level0 total", "level0 b", "level1 total", "level1 b"]
    assert row(result, "level0", "b").std_error == 0


def test_an_outweighed_measurement_and_a_repeated_level_are_waste(world):
    split = {"level1": {"weight": 8, "queries": {"total": 1}}, "level2": 1}
    split["level0"] = {"weight": 1, "queries": {"total": 1, "ab": 2}}
    (warning,) = planned(world, {"privacy": {"epsilon": 4, "split": split}}).warnings
    assert warning.startswith("level0 total gets 3.33% of the budget, which is nearly wasted")
    world.settings["geography"]["levels"]["again"] = {"prefix": 4}
    assert not planned(world).warnings
    assert "level2 and again are the same areas" in planned(world, {"privacy": {"epsilon": 4}}).warnings[0]


def test_what_is_not_determined_has_no_standard_error(world):
    split = {"level0": 1, "level1": 1, "level2": {"weight": 1, "queries": {"a": 1}}}
    result = planned(world, {"privacy.split": split})
    assert row(result, "level2", "b").std_error is None and row(result, "level2", "total").std_error > 0
    assert "do not determine b, ab, band" in result.warnings[0] and "unknown" in str(result)


def test_aligning_brings_an_overlay_nearer_and_an_empty_one_has_no_figures(world):
    world.areas["nowhere"] = ""
    world.settings["geography"]["overlays"].append("nowhere")
    plain, aligned = planned(world), planned(world, {"geography.align": ["place"]})
    assert aligned.overlays[0].distance["mean"] < plain.overlays[0].distance["mean"]
    assert aligned.levels[1].measured_areas > aligned.levels[1].areas == plain.levels[1].areas
    assert (plain.overlays[1].areas, plain.overlays[1].std_errors) == (0, {}) and "nowhere" in plain.text(
        details=True
    )


def test_medians_take_their_share(world):
    medians = [
        {"attribute": "a", "by": ["b"], "levels": ["level1"], "share": "1/8"},
        {"attribute": "b", "levels": ["level1"], "share": "1/8"},
    ]
    result = planned(world, {"medians": medians})
    assert [(each.attribute, each.by, each.share) for each in result.medians] == [
        ("a", ["b"], 0.125),
        ("b", [], 0.125),
    ]
    assert sum(each.share for each in result.queries) == pytest.approx(0.75)
    assert result.losses.levels["level1"].rho == pytest.approx(0.25) and "median a by b" in str(result)


def test_local_errors_grow_with_the_root_of_the_respondents(world):
    local = {"privacy": {"epsilon": 2, "neighbours": "local"}}
    one, many = planned(world, local), planned(world, local, respondents=100 * len(world.areas))
    assert "--respondents" in one.warnings[0] and not many.warnings
    reports = row(one, "level2", "reports")
    assert reports.std_error**2 == pytest.approx(reports.variance)
    assert row(many, "level2", "ab").std_error == pytest.approx(10 * reports.std_error)
    assert row(many, "level1", "total").std_error == 0 and "one respondent" in many.text(details=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"privacy.split": {"level0": 1, "level1": 1, "level2": 0}}, "nothing else determines"),
        ({"geography.align": ["place"], "invariants.level1": ["total"]}, "cuts level1 into pieces"),
        (
            {"constraints": [{"where": {"a": [0]}, "min": 3}, {"where": {}, "max": 2}]},
            "cannot be met in level2",
        ),
        ({"ties": [{"release": "absent", "by": []}]}, "no such folder"),
        ({"privacy.ledger": {"path": "ledger.db", "limit": {"rho": "1/4"}}}, "limit"),
    ],
)
def test_it_refuses_what_a_run_would(world, overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        planned(world, overrides)
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError):
        run(world.settings, "release", overrides=overrides, **world.frames, workers=1)


def test_a_tie_is_checked_against_the_earlier_release(world, tmp_path):
    run(world.settings, tmp_path / "first", **world.frames, workers=1, seed=1)
    world.settings["ties"] = [{"release": str(tmp_path / "first"), "by": []}]
    assert "NOT PRIVATE" in planned(world).warnings[0]
    with pytest.raises(UserError, match="tie 1 cannot be met"):
        planned(world, {"constraints": [{"where": {"a": [0]}, "min": 1000}]})


@pytest.mark.parametrize("option", [{"groups": [0]}, {"respondents": 5}, {"workers": 0}, {"records": 0}])
def test_bad_options_are_refused(world, option):
    with pytest.raises(UserError):
        planned(world, **option)


def test_a_wide_schema_is_dealt_and_its_errors_are_those_of_each_query_alone(world):
    wide = {f"attributes.x{k}": {"from": 1, "to": 50} for k in range(6)}
    result = planned(world, wide | {"queries": {"pair": ["x0", "x1"], "one": ["x2"]}, "privacy.rho": 1})
    assert (result.method, planned(world).method) == ("dealt", "dense")
    assert "93,750,000,000 cells" in result.method_reason and "Dealing adds an error" in str(result)
    assert all(0 < each.std_error**2 < each.variance == 6 for each in result.queries)
    assert result.costs.likely_memory_bytes < 2**31 and result.costs.disk_bytes < 2**26


def test_declared_tables_are_warned_of_in_place_of_queries(world):
    split = {"level0": 1, "level1": 1, "level2": {"weight": 1, "queries": {"a": 1}}}
    tables = {"T": {"by": ["b"], "geographies": world.levels}}
    (warning,) = planned(world, {"privacy.split": split, "tables": tables}).warnings
    assert warning.startswith("The table T is not determined for level2")
    assert warning.endswith("Give the query b a weight in privacy.split.level2")


def test_a_plan_says_how_the_levels_are_cut_and_what_a_move_between_pieces_costs(world):
    assert "No level is cut" in str(planned(world, {"geography.align": []}))
    cuts = [{"level": "level0", "along": ["place"], "further": True}, {"level": "level1", "along": ["place"]}]
    result = planned(world, {"geography.cuts": cuts})
    assert "further level level0+place" in str(result) and "level1 is cut along place" in str(result)
    assert [each.level for each in result.levels] == ["level0", "level0+place", "level1", "level2"]
    # A move within an area of level1 may cross a place's edge, and so shows in the further level above.
    assert result.losses.within["level1"] == result.losses.within["level0"]


def test_the_loss_with_a_tie_includes_the_earlier_release(world, tmp_path):
    run(
        world.settings,
        tmp_path / "first",
        overrides={"invariants.level0": ["total"]},
        **world.frames,
        workers=1,
    )
    text = str(planned(world, {"ties": [{"release": str(tmp_path / "first"), "by": []}]}))
    assert "With ties   rho 1, " in text and "level0 total in first" in text


def test_at_the_prompt_a_plan_is_short_and_its_tables_are_data_frames(world):
    world.settings["queries"]["<b>"] = ["a"]
    result = planned(world)
    assert len(repr(result).splitlines()) < 24 and "rho 0.5" in repr(result)
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
    assert result.frames["std_errors"].loc["ab", "level1"] == row(result, "level1", "ab").std_error
    assert result.frames["queries"]["share"].sum() == pytest.approx(1)


def test_it_opens_with_warnings_and_declared_tables_and_keeps_the_rest_for_a_flag(world, tmp_path, capsys):
    world.settings["tables"] = {
        "T": {"title": "People by b", "by": ["b"], "geographies": ["level1", "place"]}
    }
    world.settings["privacy"]["split"] = {
        "level0": 1,
        "level1": 1,
        "level2": {"weight": 1, "queries": {"a": 1}},
    }
    world.settings["geography"]["align"] = []
    file = written(world, tmp_path)
    assert main(["plan", file]) == 0
    attention, errors, *rest = capsys.readouterr().out.split("\n\n")
    assert attention.startswith("Needs attention\n- The table T is not determined")
    assert re.search(r"table +level1 +place\n.*\nT: People by b +[\d.]+ +\S+\n", errors)
    assert main(["plan", file, "--details"]) == 0
    details = capsys.readouterr().out
    for words in "The same guarantee at other deltas", "people change at once":
        assert words in details and words not in "".join(rest)


@pytest.mark.parametrize("method", ["dense", "dealt"])
def test_a_declared_tables_error_is_that_of_the_cells_that_it_counts(world, method):
    tables = {
        "whole": {"by": ["b", "a"]},
        "part": {"by": ["b"], "where": {"a": [0]}},
        "rest": {"by": ["a", "b"], "where": {"a": [1, 2]}},
    }
    wide = {f"attributes.x{k}": {"from": 1, "to": 50} for k in range(6) if method == "dealt"}
    result = planned(world, wide | {"tables": tables})
    assert result.method == method
    errors = result.frames["tables"]
    assert errors.loc["whole"].tolist() == pytest.approx(result.frames["std_errors"].loc["ab"].tolist())
    pooled = (errors.loc["part"] ** 2 + 2 * errors.loc["rest"] ** 2) / 3
    assert pooled.tolist() == pytest.approx((errors.loc["whole"] ** 2).tolist())
