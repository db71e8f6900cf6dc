import errno
import hashlib
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from topdown.privacy.store import commit_once


@pytest.fixture
def places(tmp_path):
    for name in ("release", "receipts"):
        (tmp_path / name).mkdir()
    return tmp_path / "release" / "part", tmp_path / "receipts" / "part"


def test_of_racing_draws_one_wins_and_all_agree_on_it(places):
    (part, receipt), barrier = places, Barrier(8)

    def draw():
        barrier.wait()
        return secrets.token_bytes(100)

    with ThreadPoolExecutor(8) as pool:
        hashes = set(pool.map(lambda _: commit_once(part, receipt, draw), range(8)))
    assert hashes == {hashlib.sha256(part.read_bytes()).hexdigest()}
    assert [*part.parent.iterdir(), *receipt.parent.iterdir()] == [part, receipt]


def test_a_release_on_another_file_system_gets_a_copy(places, monkeypatch):
    (part, receipt), link = places, Path.hardlink_to

    def link_within_a_folder(path, target):
        if path.parent != target.parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        link(path, target)

    monkeypatch.setattr(Path, "hardlink_to", link_within_a_folder)
    assert commit_once(part, receipt, lambda: b"first") == commit_once(part, receipt, lambda: b"second")
    assert part.read_bytes() == b"first"
    assert [*part.parent.iterdir(), *receipt.parent.iterdir()] == [part, receipt]
