import json
import shutil

import numpy as np
import pytest
from exported import counts, tally
from scipy.optimize import LinearConstraint, milp
from worlds import make_world, random_where

import topdown
from topdown.cli.entry import main
from topdown.common.errors import CheckError, UserError
from topdown.common.files import hash_file
from topdown.release.manifest import read_manifest


def release(world, out, seed=1, **settings):
    topdown.run(world.settings | settings, out, **world.frames, workers=1, seed=seed)
    return out


def is_feasible(world, limits):
    """Whether any integer table keeps the invariants and `limits`: the cells, least and most of each area."""
    areas, rows = len(world.truth), []
    for cells, low, high in limits:
        rows.append(LinearConstraint(np.kron(np.eye(areas), cells.ravel()), low, high))
    for level, queries in world.settings["invariants"].items():
        for cells in (each for query in queries for each in entries(world, world.settings["queries"][query])):
            matrix = np.kron(world.sums(np.eye(areas), level), cells.ravel())
            rows.append(LinearConstraint(matrix, *[matrix @ world.truth.ravel()] * 2))
    return milp(np.zeros(world.truth.size), constraints=rows, integrality=1).success


def chosen(world, where):
    cells = np.zeros(world.truth.shape[1:], int)
    cells[
        np.ix_(*(where.get(name, range(size)) for name, size in zip(world.names, cells.shape, strict=True)))
    ] = 1
    return cells


def entries(world, by):
    sizes = [len(world.settings["attributes"][name]) for name in by]
    return [chosen(world, {name: [k] for name, k in zip(by, at, strict=True)}) for at in np.ndindex(*sizes)]


def in_rows(world, folder):
    """A release's smallest areas in the order of `world.truth`."""
    return world.published(folder, world.levels[-1])[np.argsort(np.argsort(world.areas["id"].to_numpy()))]


def random_link(world, earlier, rng):
    """Tie or bound the world by an earlier release. Returns the limits that every area must then keep."""
    table, limits = in_rows(world, earlier).reshape(len(world.truth), -1), []
    margins = [name for name in world.settings["queries"] if name != "band"]
    world.settings["ties"] = []
    for name in rng.choice(margins, rng.choice([0, 1, 1, 1, 2]), replace=False):
        by, where = world.settings["queries"][name], random_where(world, rng) if rng.random() < 0.2 else {}
        world.settings["ties"].append({"release": earlier, "by": by[::-1], "where": where})
        for cells in entries(world, by):
            limits.append((cells, *[table @ (cells * chosen(world, where)).ravel()] * 2))
    for number, rule in enumerate(world.settings["constraints"]):
        sides = [world.areas[f"{side}{number}"] if "min" in rule else 0 for side in ("low", "high")]
        limits.append((chosen(world, rule["where"]), *sides))
    if not world.settings["ties"] or rng.random() < 0.3:
        ours, theirs, times = (
            random_where(world, rng),
            random_where(world, rng),
            int(rng.choice([1, 3, 99999])),
        )
        bound, sums = {"release": earlier, "where": theirs}, table @ chosen(world, theirs).ravel()
        world.settings["constraints"].append({"where": ours, "min": bound, "max": bound | {"times": times}})
        limits.append((chosen(world, ours), sums, sums * times))
    if rng.random() < 0.5:
        world.settings["invariants"] = {
            rng.choice(world.levels): [rng.choice(["total", rng.choice(margins)])]
        }
    return limits


def try_random_products(seed, folder):
    rng = np.random.default_rng(seed)
    world = make_world(rng, depth=rng.integers(1, 4), shape=(3, 2, 2), rho=rng.choice(["1/20", "2", "1e6"]))
    if rng.random() < 0.3:
        world.forbid(random_where(world, rng) | {"c": [0]})
    if rng.random() < 0.3:
        world.bound(random_where(world, rng), rng)
    kept = {"constraints": world.settings["constraints"][: rng.integers(4)]}
    earlier = release(world, folder / "earlier", seed, invariants={world.levels[0]: ["total"]}, **kept)
    limits = random_link(world, earlier, rng)
    if rng.random() < 0.3:
        world.settings["constraints"].append({"if_any": {"b": [0]}, "then_some": {"b": [1]}})
    world.settings["postprocess"] = {"estimator": rng.choice(["full", "classic"])}
    try:
        later = release(world, folder / "later", seed + 1)
    except UserError as error:
        assert not (folder / "later").exists()
        if "has noise in them" in str(error):
            assert world.settings["invariants"] and world.settings["ties"]
            return "noisy"
        if "cannot be met" in str(error):
            assert "if_any" in str(error) or not is_feasible(world, limits)
            return "infeasible"
        assert "cannot be guaranteed" in str(error)
        return "crossing"
    for cells, low, high in limits:
        sums = in_rows(world, later).reshape(len(world.truth), -1) @ cells.ravel()
        assert np.all(low <= sums) and np.all(sums <= high)
    assert "ties to earlier releases" in topdown.verify(later, tied_to=[earlier], workers=1).checks
    return "met"


@pytest.mark.slow
def test_random_ties_are_met_or_else_refused_before_measuring(tmp_path):
    outcomes = [try_random_products(seed, tmp_path / str(seed)) for seed in range(12)]
    assert {"met", "infeasible"} <= set(outcomes)


@pytest.fixture(scope="module")
def world():
    world = make_world(np.random.default_rng(5), mean=2)
    world.areas["zone"] = np.arange(len(world.areas)) % 2
    return world


@pytest.fixture(scope="module")
def earlier(world, tmp_path_factory):
    """A seeded release by `b` and `band`, with its attributes, values and areas in other orders."""
    settings = {
        "input": world.settings["input"] | {"ignore": ["a", "c"]},
        "privacy": world.settings["privacy"],
    }
    settings["geography"] = {"area": "id", "levels": {"zone": {"column": "zone"}, "id": {"column": "id"}}}
    settings |= {"attributes": {"b": [1, 0], "band": ["high", "low"]}, "queries": {"all": ["band", "b"]}}
    records = world.records.assign(band=lambda rows: np.where(rows.a < 2, "low", "high"))
    out = tmp_path_factory.mktemp("ties") / "earlier"
    topdown.run(settings, out, input=records, geography=world.areas, workers=1, seed=0)
    return out


@pytest.fixture(scope="module")
def tied(world, earlier):
    return release(world, earlier.with_name("tied"), None, ties=[{"release": earlier, "by": ["band", "b"]}])


def test_a_recode_is_tied_to_an_attribute_by_name_and_value(world, earlier, tied):
    ours = counts(tied, "level2").assign(band=lambda rows: np.where(rows.a < 2, "low", "high"))
    assert tally(ours, ["area", "band", "b"]) == tally(counts(earlier, "id"), ["area", "band", "b"])
    assert (world.margin(in_rows(world, tied), "band") != world.margin(world.truth, "band")).any()


def test_a_seed_is_passed_on_through_every_tie_and_bound(world, tied, tmp_path):
    third = release(world, tmp_path / "third", None, constraints=[{"max": {"release": tied}}])
    again = topdown.run(
        world.settings | {"constraints": [{"max": {"release": tied}}]},
        tmp_path / "again",
        measurements=third,
        workers=1,
    )
    assert [read_manifest(each)["private"] for each in (tied, third, again.folder)] == [False] * 3
    assert not topdown.verify(again.folder, tied_to=[tied], workers=1).private
    assert str(tied.parent) not in (third / "manifest.json").read_text()


def test_a_tied_release_verifies_alone_but_not_with_another_earlier_one(world, earlier, tied, tmp_path):
    assert main(["verify", str(tied), "--workers", "1"]) == 0
    with pytest.raises(CheckError, match="tie 1 comes from a release that is not among those given"):
        topdown.verify(tied, tied_to=[release(world, tmp_path / "other")], workers=1)


def test_verifying_together_finds_a_false_claim(world, earlier, tied, tmp_path):
    forged = shutil.copytree(tied, tmp_path / "forged")
    (forged / "manifest.json").write_text(json.dumps(read_manifest(tied) | {"private": True}))
    with pytest.raises(CheckError, match="marked private, but is tied to a seeded release"):
        topdown.verify(forged, tied_to=[earlier], workers=1)
    other, manifest = release(world, tmp_path / "other"), read_manifest(tied)
    manifest["ties"][0]["manifest_sha256"] = hash_file(other / "manifest.json")
    (forged / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckError, match="differs from the earlier release"):
        topdown.verify(forged, tied_to=[other], workers=1)


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"ties.0.by": ["c"]}, "tie 1 does not fit the release .*unknown attribute or recode 'c'"),
        ({"ties.0.where": {"band": ["mid"]}}, "unknown value of band 'mid'"),
        ({"attributes.b": [0, 1, 2]}, "unknown value of b '2'"),
        ({"ties.0.release": "nowhere"}, "nowhere: no such folder"),
        ({"invariants.level1": ["total"]}, "the invariant total of level1 cannot be met: tie 1"),
        ({"constraints": [{"where": {"c": [0]}, "max": 99}]}, "tie 1 cuts across"),
    ],
)
def test_a_tie_that_cannot_hold_costs_no_budget(world, earlier, tmp_path, overrides, problem):
    ledger = {"path": tmp_path / "ledger.db", "limit": {"rho": "1/2"}}
    settings = world.settings | {"ties": [{"release": earlier, "by": ["band", "b"]}]}
    settings["privacy"] = settings["privacy"] | {"ledger": ledger}
    with pytest.raises(UserError, match=problem):
        topdown.run(settings, tmp_path / "out", overrides=overrides, **world.frames, workers=1)
    assert not (tmp_path / "out").exists()
    assert not ledger["path"].exists() or not topdown.ledger(ledger["path"]).charges


def test_both_releases_must_list_the_same_areas(world, earlier, tmp_path):
    last = world.areas.id.iloc[-1]
    frames = {name: frame[frame.id != last] for name, frame in world.frames.items()}
    with pytest.raises(UserError, match=f"same smallest areas, but {last} is in only one"):
        topdown.run(world.settings | {"ties": [{"release": earlier, "by": []}]}, tmp_path / "out", **frames)


def test_a_tie_may_be_by_a_recode_that_the_earlier_release_lacks(world, tmp_path):
    plain = {"recodes": {}, "queries": {"all": ["a", "b", "c"]}}
    earlier = release(world, tmp_path / "earlier", **plain)
    for recode in world.settings["recodes"]["band"], {"of": "a", "breaks": [0, 2]}:
        out, ties = tmp_path / str(list(recode)[1]), [{"release": earlier, "by": ["band", "b"]}]
        later = release(world, out, 2, recodes={"band": recode}, ties=ties)
        assert (
            world.margin(in_rows(world, later), "band") == world.margin(in_rows(world, earlier), "band")
        ).all()
        assert "ties to earlier releases" in topdown.verify(later, tied_to=[earlier], workers=1).checks


def test_recodes_that_share_a_name_but_not_their_groups_are_refused(world, tmp_path):
    ties = [{"release": release(world, tmp_path / "earlier"), "by": ["band"]}]
    other = {"band": {"of": "a", "groups": {"low": [0], "high": [1, 2, 3]}}}
    with pytest.raises(
        UserError, match="the a 1 in the group 'low' of band, and this pipeline has it in 'high'"
    ):
        release(world, tmp_path / "later", recodes=other, ties=ties)
