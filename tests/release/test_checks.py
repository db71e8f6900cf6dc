"""`verify` finds each kind of fault, also where the manifest's hashes were made to fit."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from worlds import make_world

import topdown
from topdown.common.files import hash_file


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    world = make_world(np.random.default_rng(1), mean=20)
    world.forbid({"a": [3], "b": [0]})
    world.settings["invariants"] = {"level1": ["total"]}
    out = tmp_path_factory.mktemp("made") / "release"
    topdown.run(world.settings, out, **world.frames, seed=1)
    return out


@pytest.fixture
def release(made, tmp_path):
    return shutil.copytree(made, tmp_path / "release")


def edit_manifest(release, change):
    manifest = json.loads((release / "manifest.json").read_text())
    change(manifest)
    (release / "manifest.json").write_text(json.dumps(manifest))


def forge(release, kind, level, change):
    name = f"{kind}/{level}.parquet/part-000000.parquet"
    old = pq.read_table(release / name)
    new = pa.Table.from_pandas(change(old.to_pandas()), preserve_index=False)
    pq.write_table(new if kind == "counts" else new.cast(old.schema), release / name)
    edit_manifest(release, lambda manifest: manifest["files"].update({name: hash_file(release / name)}))


def fails(release, words):
    with pytest.raises(topdown.CheckError, match=words):
        topdown.verify(release)


def test_a_copy_verifies(release):
    assert "invariants" in str(topdown.verify(release))


def test_a_changed_missing_or_extra_file_is_found(release):
    part = release / "measurements" / "level2.parquet" / "part-000000.parquet"
    part.write_bytes(part.read_bytes() + b" ")
    fails(release, "does not match its hash")
    part.unlink()
    fails(release, "is missing")
    (release / ".notes").touch()
    fails(release, "not listed")
    (release / "manifest.json").unlink()
    fails(release, "not a finished release")


def first_count(value):
    return lambda table: table.assign(count=np.where(table.index == 0, value, table["count"]))


@pytest.mark.parametrize(
    ("kind", "level", "change", "words"),
    [
        ("counts", "level2", first_count(-1), "not positive"),
        ("counts", "level2", first_count(0.5), "integer"),
        ("counts", "level2", first_count(10**6), "not the sum of its children"),
        ("counts", "level0", lambda table: table[1:], "not the sum of its children"),
        ("counts", "level2", lambda table: table.assign(a=9), "unknown value"),
        ("invariants", "level1", lambda table: table.assign(values=table["values"] + 1), "breaks"),
        ("measurements", "level2", lambda table: table[1:], "does not measure each"),
        ("measurements", "level1", lambda table: table.assign(variance=1.0), "variance"),
    ],
)
def test_a_forged_table_is_found(release, kind, level, change, words):
    forge(release, kind, level, change)
    fails(release, words)


def test_a_broken_structural_zero_is_found(release):
    forge(release, "counts", "level2", lambda table: table.assign(a=table["a"].replace({2: 3, 3: 2})))
    fails(release, "structural zero")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest["queries"][0].update(parameter="1/100"), "is not the pipeline's"),
        (lambda manifest: manifest["privacy"].update(epsilon=0.1), "privacy.epsilon should be"),
        (lambda manifest: manifest["privacy"].update(invariants={}), "privacy.invariants should be"),
        (lambda manifest: manifest.pop("queries"), "malformed"),
    ],
)
def test_a_false_claim_is_found(release, change, words):
    edit_manifest(release, change)
    fails(release, words)


def test_a_later_format_asks_for_an_upgrade(release):
    edit_manifest(release, lambda manifest: manifest.update(format_version=99))
    with pytest.raises(topdown.UserError, match="Upgrade"):
        topdown.verify(release)
