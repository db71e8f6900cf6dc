import re

import pytest
from exported import make_release

from topdown.publish.export import export
from topdown.release.manifest import read_manifest


def note(release, out):
    return " ".join((export(release, out, format="csv") / "methods.txt").read_text("utf-8").split())


def test_the_note_gives_the_budget_rounded_up_and_what_is_exact(release, tmp_path):
    text, rho = note(release, tmp_path), read_manifest(release)["privacy"]["rho"]
    assert "(ε): 30 " in text and "(δ): 1e-09 " in text and "Neighbours: replace" in text
    assert rho <= float(re.search(r"\(ρ\).*?: (\S+)", text)[1]) < rho * 1.00001
    assert "Invariants: the total in the whole territory." in text
    assert not any("NOT" in path.read_text("utf-8") for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        (
            {"neighbours": "add-remove"},
            ["(δ): 0 (pure", "(ρ), in zero-concentrated differential privacy: 8 ", "There are no invariants"],
        ),
        ({"neighbours": "local"}, ["answers were changed at random", "the total in each village"]),
    ],
)
def test_the_note_follows_the_privacy_model(tmp_path, settings, phrases):
    release = make_release(tmp_path / "release", 1, privacy={"epsilon": 4, **settings}, invariants=None)
    text = note(release, tmp_path / "out")
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.parametrize("format", ["microdata", "csv"])
def test_every_file_of_a_seeded_release_is_marked_and_for_its_owner_only(seeded, tmp_path, format, caplog):
    files = list(export(seeded, tmp_path, format=format).iterdir())
    assert len(files) > 3 and "NOT PRIVATE" in caplog.text
    for file in files:
        assert re.search("NOT.PRIVATE", file.read_text("utf-8")[:1000]) and not file.stat().st_mode & 0o077


def test_a_tied_release_states_the_loss_of_its_whole_chain_and_its_ancestors_invariants(tmp_path):
    earlier = make_release(tmp_path / "a", 1, privacy={"rho": 100}, invariants={"village": ["total"]})
    for name in "bc":
        ties = [{"release": earlier, "by": ["sex"]}]
        earlier = make_release(tmp_path / name, 1, privacy={"rho": "0.001"}, invariants=None, ties=ties)
    text = note(earlier, tmp_path / "out")
    assert "differential privacy: 100.002 " in text and "village total in a" in text
    assert "no invariants" not in text
