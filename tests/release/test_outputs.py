import errno
import os
from pathlib import Path

import pytest

from topdown.common.errors import UserError
from topdown.release.outputs import check_folder, staged


def test_files_appear_only_if_all_are_written(tmp_path):
    with pytest.raises(KeyError), staged(tmp_path / "out") as scratch:
        (scratch / "first").write_text("new")
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_a_file_is_replaced_only_if_that_is_asked_for(tmp_path):
    (tmp_path / "report").write_text("old")
    with pytest.raises(UserError, match="never overwritten"), staged(tmp_path) as scratch:
        (scratch / "report").write_text("new")
    assert (tmp_path / "report").read_text() == "old"
    with staged(tmp_path, replace=True, confidential=True) as scratch:
        (scratch / "report").write_text("new")
    assert (tmp_path / "report").read_text() == "new" and not (tmp_path / "report").stat().st_mode & 0o077


def test_a_folder_under_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file is a file, not a folder"):
        check_folder(tmp_path / "file" / "out" / "deeper")


def test_two_commands_may_write_to_one_new_folder_at_once(tmp_path):
    with staged(tmp_path / "out") as first:
        (first / "first").write_text("new")
        with staged(tmp_path / "out") as second:
            (second / "second").write_text("new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["first", "out", "second"]


def test_files_reach_a_folder_on_another_disk(tmp_path, monkeypatch):
    out, replace = tmp_path / "disk", Path.replace
    out.mkdir()

    def within_disk(source, target):
        if out not in source.parents:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return replace(source, target)

    monkeypatch.setattr(os.path, "ismount", lambda path: path == out)
    monkeypatch.setattr(Path, "replace", within_disk)
    with staged(out, confidential=True) as draft:
        (draft / "table").write_text("new")
        assert not list(out.iterdir())
    assert [(path.read_text(), path.stat().st_mode & 0o777) for path in out.iterdir()] == [("new", 0o600)]
