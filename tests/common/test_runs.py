"""Sorted runs give back any range of areas, and nothing without their key."""

import numpy as np
import pytest

from topdown.common import runs
from topdown.common.arrays import Counts
from topdown.common.errors import CheckError
from topdown.common.runs import Key, Runs, RunWriter


def written(folder, chunks):
    writer = RunWriter(folder, Key())
    for chunk in chunks:
        writer.add(chunk)
    writer.flush()
    return writer.key


@pytest.mark.parametrize("entries", [0, 1, 2047, 2048, 2049, 20_000])
def test_any_range_of_areas_is_read_back(tmp_path, monkeypatch, entries):
    monkeypatch.setattr(runs, "_RUN_ENTRIES", 7000)
    rng = np.random.default_rng(entries)
    table = Counts(rng.integers(0, 6, entries), rng.permutation(entries), rng.choice([-3, 2**50], entries))
    key = written(tmp_path, [Counts(*part) for part in np.array_split(np.array(table), 5, axis=1)])
    for start, stop in (0, 6), (0, 1), (2, 4), (5, 9), (6, 9):
        found = Counts.join(list(Runs(tmp_path, key, range(start, stop)))).summed()
        assert np.array_equal(found, table.summed().between(start, stop))


def test_a_files_size_does_not_count_its_cells(tmp_path):
    sizes = set()
    for entries in 0, 1, 500:
        written(tmp_path, [Counts(*np.tile(np.arange(1, entries + 1), (3, 1)))])
        sizes.add((tmp_path / "0-0").stat().st_size)
    assert len(sizes) == 1


@pytest.mark.parametrize("fault", ["another key", "a changed bit", "cut short", "another name"])
def test_a_run_that_is_not_as_it_was_written_is_refused(tmp_path, fault):
    key, path = written(tmp_path, [Counts(*np.tile(np.arange(1, 5000), (3, 1)))]), tmp_path / "0-0"
    content = path.read_bytes()
    if fault == "another key":
        key = Key()
    elif fault == "another name":
        path.rename(tmp_path / "1-0")
    else:
        path.write_bytes(content[:-20] if fault == "cut short" else bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(CheckError, match="damaged"):
        list(Runs(tmp_path, key, range(5000)))


def test_a_key_does_not_show_in_a_log():
    assert repr(Key()) == "Key()"
