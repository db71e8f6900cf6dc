import pytest
import yaml

from topdown.cli.entry import main
from topdown.pipeline.document import Document
from topdown.pipeline.model import load_pipeline

PIPELINE = """\
version: 1
input: {path: people/*.csv, area: id}
geography:
  path: areas.csv
  area: id
  levels: {tract: {prefix: 1}, block: {prefix: 2}}
  overlays: [place]
  lookups: [{path: ../places.csv, area: id, columns: {place: place}}]
attributes:
  answer: [no, "null", "010", "a: b", é, "1.50", "~"]
queries: {total: [], cells: [answer]}
privacy: {epsilon: 3, delta: 1e-10, ledger: {path: ledger.db, limit: {rho: 5}}}
targets:
  - {geography: place, query: total, error: 4}
  - {geography: block, query: cells, error: 61/2}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "project"
    (folder / "people").mkdir(parents=True)
    (folder / "people" / "1.csv").write_text("id,answer\n11,no\n12,010\n22,a: b\n")
    (folder / "areas.csv").write_text("id\n11\n12\n21\n22\n")
    (tmp_path / "places.csv").write_text("id,place\n11,p\n12,q\n21,q\n22,q\n")
    (folder / "pipeline.yaml").write_text(PIPELINE, encoding="utf-8")
    return folder / "pipeline.yaml"


def optimize(*arguments):
    return main(["optimize", "project/pipeline.yaml", *map(str, arguments)])


def test_the_file_runs_as_it_is_from_a_new_folder(source, tmp_path, capsys):
    assert optimize("--out", "new/folder/best.yaml", "--smallest-budget") == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Budget before", "Budget after", "Every target is met"))
    assert main(["run", "new/folder/best.yaml", "--out", "release", "--workers", "1"]) == 0
    assert (source.parent / "ledger.db").exists()
    assert [file.name for file in (tmp_path / "new" / "folder").iterdir()] == ["best.yaml"]


def test_beside_its_source_the_file_differs_only_in_the_split_and_what_was_set(source):
    assert optimize("--out", "project/best.yaml", "--set", "postprocess.solver=cvxpy") == 0
    written = Document.read(source.with_name("best.yaml"))
    assert (
        written.changed({"privacy.split": None, "postprocess": None}).content == Document.read(source).content
    )
    assert written.content["postprocess"] == {"solver": "cvxpy"}
    other_reader = yaml.safe_load(source.with_name("best.yaml").read_text(encoding="utf-8"))
    assert other_reader["privacy"]["split"]["block"]["weight"] > 0


@pytest.mark.parametrize("out", ["best.yaml", "elsewhere/best.yaml"])
def test_every_path_leads_where_it_did(source, out):
    rules = ["ties=[{release: first, by: []}]", "constraints=[{max: {release: ../second}}]"]
    assert optimize("--out", out, "--set", rules[0], "--set", rules[1]) == 0
    new, folder = load_pipeline(out), source.parent
    paths = {
        new.input.path: folder / "people" / "*.csv",
        new.geography.path: folder / "areas.csv",
        new.geography.lookups[0].path: folder.parent / "places.csv",
        new.privacy.ledger.path: folder / "ledger.db",
        new.ties[0].release: folder / "first",
        new.constraints[0].max.release: folder.parent / "second",
    }
    assert [path.resolve() for path in paths] == list(paths.values())


@pytest.mark.slow
def test_only_its_own_output_is_replaced_unasked(source, tmp_path, capsys):
    (tmp_path / "link.yaml").symlink_to(source)
    refusals = {
        source: "is the pipeline itself",
        "link.yaml": "is the pipeline itself",
        "places.csv": "exists",
        "project": "is a folder",
        "places.csv/best.yaml": "not a folder",
    }
    for out, message in refusals.items():
        assert optimize("--out", out) == 2
        assert message in capsys.readouterr().err
    assert source.read_text(encoding="utf-8") == PIPELINE
    assert [optimize("--out", "best.yaml") for _ in range(2)] == [0, 0]
    assert main(["optimize", "best.yaml", "--out", "best.yaml"]) == 2
    assert optimize("--out", source, "--overwrite") == 0
    assert load_pipeline(source).privacy.split


def test_a_bad_number_of_trials_is_refused(source, capsys):
    assert optimize("--out", "best.yaml", "--trials", "-1") == 2
    assert "--trials must be from 0 to 200, not -1" in capsys.readouterr().err
