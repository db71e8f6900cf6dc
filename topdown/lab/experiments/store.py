"""The scores of finished runs, kept in an owner-only folder so that an experiment can resume and grow."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from topdown.common.files import owner_only, replacing
from topdown.common.locks import lock
from topdown.lab.evaluation.metrics import Score

FOLDER = ".runs"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Store:
    """A run is named by the digest of all that decides its scores, so a stale one is never found."""

    folder: Path

    def load(self, digest: str, seed: int) -> list[Score] | None:
        """None also for a file that is damaged or of another format, since a run can be done again."""
        try:
            content = json.loads(self._path(digest, seed).read_text(encoding="utf-8"))
            current = content["format_version"] == _FORMAT_VERSION
            return [Score(*row) for row in content["scores"]] if current else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def save(self, digest: str, seed: int, scores: Sequence[Score]) -> None:
        content = {"format_version": _FORMAT_VERSION, "scores": scores}
        with replacing(self._path(digest, seed)) as temporary:
            owner_only(temporary).write_text(json.dumps(content), encoding="utf-8")

    def _path(self, digest: str, seed: int) -> Path:
        return self.folder / f"{digest}-{seed}.json"


@contextmanager
def open_store(out: Path) -> Iterator[Store]:
    """Locked for one experiment at a time."""
    (out / FOLDER).mkdir(0o700, exist_ok=True)
    with lock(out / FOLDER / "lock", f"another experiment is working in {out}"):
        yield Store(out / FOLDER)
