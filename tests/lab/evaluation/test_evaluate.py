"""`topdown evaluate`, on releases of a village."""

import pandas as pd
import pytest
from reports import HOSTILE, Report, save, village

from topdown.cli.entry import main
from topdown.common.errors import UserError
from topdown.engine.run import run
from topdown.lab.evaluation.evaluate import evaluate
from topdown.lab.reports import plots

SETTINGS, FRAMES = village()


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return run(SETTINGS, tmp_path_factory.mktemp("made") / "release", seed=3, workers=1, **FRAMES).folder


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: "<svg/>")


def figure(metrics, **keys):
    return metrics.loc[(metrics[list(keys)] == list(keys.values())).all(axis=1), "value"].item()


def test_the_command_writes_errors_that_pandas_confirms_for_the_owner_alone(release, tmp_path, capsys):
    out = tmp_path / "report"
    assert main(["evaluate", str(save(tmp_path, SETTINGS, FRAMES)), str(release), "--out", str(out)]) == 0
    published = pd.read_parquet(release / "counts" / "block.parquet").astype({"area": str, "age": str})
    true = FRAMES["input"].set_index(["id", "age"])["n"].rename_axis(["area", "age"])
    errors = published.set_index(["area", "age"])["count"].sub(true, fill_value=0)
    towns = FRAMES["geography"].set_index("id")["town"]
    by_town = errors.groupby(errors.index.get_level_values(0).map(towns)).sum().drop("")
    metrics = pd.read_csv(out / "metrics.csv")
    mean = {"breakdown": "all", "metric": "mean_absolute_error"}
    assert errors.abs().sum() > 0
    assert figure(metrics, geography="block", query="detailed", **mean) == pytest.approx(
        errors.abs().sum() / 6
    )
    assert figure(metrics, geography="town", query="total", **mean) == by_town.abs().mean()
    assert figure(metrics, geography="ward", query="total", **mean) == 0
    assert set(metrics.breakdown) == {"all", "size", "diversity", "fifties", "attack", "implausible"}
    assert set(metrics.marking) == {"CONFIDENTIAL; NOT PRIVATE (seeded release)"}
    assert [path.stat().st_mode & 0o077 for path in (out, *out.iterdir())] == [0] * 4
    report = Report(out / "report.html")
    assert report.self_contained and "NOT PRIVATE" in report.text
    assert len(report.plots) >= 2 and all("CONFIDENTIAL" in plot for plot in report.plots)
    assert "CONFIDENTIAL" in capsys.readouterr().err


def test_impossible_areas_are_counted_by_rules_that_the_release_never_had(tmp_path):
    settings, _ = village(privacy={"rho": 10**6})
    rows = [("a1", "child", 5), ("a2", "adult", 21), ("b1", "child", 822)]
    wrong = FRAMES | {"input": pd.DataFrame(rows, columns=["id", "age", "n"])}
    run(settings, tmp_path / "release", workers=1, **wrong)
    rules = [{"if_any": {"age": ["child"]}, "then_some": {"age": ["adult"]}}]
    rules += [{"where": {"age": ["adult"]}, "max": {"column": "homes", "times": 9}}]
    metrics = evaluate(settings, tmp_path / "release", overrides={"constraints": rules}, **FRAMES).metrics
    counts = metrics[metrics["query"] == ""].groupby("group")["value"].agg(list)
    assert counts[counts.index.str.startswith("has ")].item() == [0, 2]
    assert counts[counts.index.str.startswith("breaks constraint 1")].item() == [0, 1]
    assert counts["everyone has age child"] == [0, 2]
    assert counts["inhabited, but homes is 0"] == [0, 1]
    assert counts["empty, but homes is above 0"] == [1, 3]
    assert set(metrics.marking) == {"CONFIDENTIAL"}


def test_the_order_of_the_areas_does_not_matter(release):
    plain = evaluate(SETTINGS, release, **FRAMES).metrics
    aligned = evaluate(SETTINGS, release, overrides={"geography.align": ["town"]}, **FRAMES).metrics
    pd.testing.assert_frame_equal(plain, aligned)


def test_another_input_is_noticed(release, caplog):
    evaluate(SETTINGS, release, **FRAMES)
    assert "another input" not in caplog.text
    evaluate(SETTINGS, release, **FRAMES | {"input": FRAMES["input"][1:]})
    assert "made from another input" in caplog.text


def test_an_empty_input_and_an_overlay_without_areas_give_a_report(tmp_path, no_plots):
    frames = {"input": FRAMES["input"].assign(n=0), "geography": FRAMES["geography"].assign(town="")}
    run(SETTINGS, tmp_path / "release", workers=1, **frames)
    metrics = evaluate(SETTINGS, tmp_path / "release", tmp_path / "report", **frames).metrics
    assert set(metrics.geography) == {"ward", "block"} and metrics.value.notna().all()


def test_labels_stay_text(release, tmp_path, no_plots):
    queries = {label: ["age"] for label in HOSTILE}
    areas = FRAMES["geography"].assign(**dict.fromkeys(HOSTILE[:3], FRAMES["geography"]["town"]))
    changes = {"queries": {"total": [], **queries}, "geography.overlays": HOSTILE[:3]}
    changes["tables"] = {f"T{k}": {"by": ["age"], "title": label} for k, label in enumerate(HOSTILE)}
    changes["targets"] = [{"geography": "block", "table": name, "error": 1} for name in changes["tables"]]
    evaluate(SETTINGS, release, tmp_path, overrides=changes, input=FRAMES["input"], geography=areas)
    report = Report(tmp_path / "report.html")
    assert report.self_contained and all(label in report.text for label in HOSTILE)
    written = pd.read_csv(tmp_path / "metrics.csv")
    assert "'=1+1" in set(written["query"]) & set(written.geography) and HOSTILE[-1] in set(written["query"])


@pytest.mark.parametrize("inside", [".", "report", "counts/a/b"])
def test_a_report_never_goes_inside_a_release_even_by_a_link(release, tmp_path, inside):
    (tmp_path / "link").symlink_to(release)
    before = sorted(release.rglob("*"))
    for out in release / inside, tmp_path / "link" / inside:
        with pytest.raises(UserError, match="inside the release"):
            evaluate(SETTINGS, release, out, **FRAMES)
    assert sorted(release.rglob("*")) == before


def test_nor_inside_an_unfinished_one(release, tmp_path):
    (tmp_path / ".next.topdown").mkdir()
    with pytest.raises(UserError, match="inside the release"):
        evaluate(SETTINGS, release, tmp_path / "next" / "report", **FRAMES)


@pytest.mark.parametrize("name", ["metrics.csv", "areas.csv", "report.html"])
def test_only_an_earlier_report_is_replaced(release, tmp_path, name, no_plots):
    evaluate(SETTINGS, release, tmp_path, **FRAMES)
    evaluate(SETTINGS, release, tmp_path, **FRAMES)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} exists"):
        evaluate(SETTINGS, release, tmp_path, **FRAMES)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": "detaild"}, "did you mean 'detailed'"),
        ({"groups": "total"}, "Valid: detailed"),
        ({"overrides": {"attributes.age": ["adult", "child"]}}, "attributes.age: its values, or their order"),
        ({"overrides": {"attributes.sex": [1, 2]}}, "the pipeline has age, sex, but"),
        ({"overrides": {"input": None}, "input": None}, "input: this section is required"),
        ({"geography": FRAMES["geography"][:5]}, "b3 is only in .*release"),
    ],
)
def test_a_pipeline_that_does_not_fit_is_refused(release, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        evaluate(SETTINGS, release, tmp_path / "report", **FRAMES | arguments)
    assert not (tmp_path / "report").exists()


def test_another_systems_records_or_counts_score_as_the_same_release_does(release, tmp_path, no_plots):
    counts = pd.read_parquet(release / "counts" / "block.parquet").rename(columns={"area": "id"})
    counts.rename(columns={"count": "n"}).to_csv(tmp_path / "theirs.csv", index=False)
    pipeline, out = save(tmp_path, SETTINGS, FRAMES), tmp_path / "report"
    assert (
        main(["evaluate", str(pipeline), "--protected", str(tmp_path / "theirs.csv"), "--out", str(out)]) == 0
    )
    assert "knows of no ε" in Report(out / "report.html").text
    ours = evaluate(SETTINGS, release, **FRAMES).metrics.drop(columns="marking")
    assert pd.read_csv(out / "metrics.csv")["value"].tolist() == pytest.approx(ours["value"].tolist())
    renamed = evaluate(SETTINGS, protected=counts, count="count", **FRAMES).metrics
    pd.testing.assert_frame_equal(renamed.drop(columns="marking"), ours)
    assert main(["evaluate", str(pipeline), "--out", str(out), str(release)]) == 0


def test_the_report_opens_with_the_worst_area_and_the_targets(tmp_path, no_plots):
    targets = [{"geography": "town", "within": "1%"}, {"geography": "block", "within": 10, "share": "80%"}]
    settings, frames = village(targets=targets)
    theirs = frames["input"].assign(n=[2, 4, 21, 217, 590, 1])
    result = evaluate(settings, out=tmp_path, protected=theirs, **frames)
    areas = pd.read_csv(tmp_path / "areas.csv").set_index(["geography", "area"])
    assert areas.loc["town", ["true", "published", "error"]].to_numpy().tolist() == [
        [821, 807, -14],
        [6, 7, 1],
    ]
    assert len(areas) == len(result.areas) == 2 + 6 + 2 and result.targets["met"].tolist() == [False, True]
    text = Report(tmp_path / "report.html").text
    assert "Targets met: 1 of 2. Missed: total within 1% in all town areas." in text
    assert "published as 808 for a true 822" in text or "published as 807 for a true 821" in text
    assert len(repr(result)) < 1000 and repr(result).startswith("CONFIDENTIAL")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give either"),
        ({"release": "x", "protected": "y"}, "give either"),
        ({"release": "x", "count": "n"}, "needs --protected"),
        ({"protected": FRAMES["input"].assign(n=-1)}, "the protected table"),
        ({"protected": FRAMES["input"].assign(id="zz")}, "the protected table.*zz"),
    ],
)
def test_a_protected_file_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        evaluate(SETTINGS, **FRAMES | arguments)
