"""What this user has drawn, and on which input, so that no budget is spent twice by accident.

draw-HASH.json      a draw on confidential input. HASH is of the input's fingerprint and of what was asked
figures-HASH.json   noisy figures whose input is recorded. HASH is of the figures
input-HASH.json     which input that was. HASH is of the figures and of the input's fingerprint

Whoever guesses an input could confirm it by these names, so they are owner-only, and no part of a release.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path

import platformdirs

from topdown.common.errors import UserError
from topdown.common.files import create_exclusively
from topdown.engine.workspace import make_private, refuse_open
from topdown.pipeline.model import Pipeline
from topdown.privacy.store import Run

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Claim:
    """A run's wish to draw noise on confidential input."""

    fingerprint: str
    """Of the input."""
    questions: Sequence[object]
    """Ways to say what is asked, each fit for JSON. A draw repeats another if they share one."""
    run: Run

    @property
    def names(self) -> list[str]:
        return sorted({_name("draw", self.fingerprint, question) for question in self.questions})


def questions_of(pipeline: Pipeline, budgets: Collection[Fraction], sources: Collection[str]) -> list[object]:
    """What makes two pipelines the same: their terms of privacy, and either their queries or their tables.

    Either will do, as default queries may follow a setting of `postprocess`, and tables may be edited freely
    beside declared queries. Titles, labels, the names of queries and the order of anything do not count.
    """
    terms = {
        "neighbours": pipeline.privacy.neighbours,
        "levels with invariants": [bool(pipeline.invariants.get(name)) for name in pipeline.geography.levels],
        "medians": sorted(each.name for each in pipeline.section("medians")),
        "sources": sorted(sources),
    }
    queries = {json.dumps(sorted(axes)) for axes in pipeline.queries.values()}
    tables = {json.dumps([sorted(each.by), each.where], sort_keys=True) for each in pipeline.tables.values()}
    asked = [{kind: sorted(own)} for kind, own in (("queries", queries), ("tables", tables)) if own]
    return [{"rho": str(rho)} | terms | each for rho in budgets for each in asked]


@dataclass(frozen=True)
class History:
    folders: tuple[Path, ...]
    remedy: str
    """How to get the figures of an earlier draw at no cost. `{out}` stands for its folder."""

    @staticmethod
    def find(out: Path, remedy: str) -> "History":
        """In the user's state folder. Nothing is written yet.

        Where that cannot be written, as in a locked-down container, two places stand in: the temporary
        folder serves every `out`, and the folder around `out` outlasts the container.
        """
        if state := _state_folder():
            folders = [state]
        else:
            name = f".topdown-history-{os.geteuid()}"
            folders = sorted({Path(tempfile.gettempdir()).resolve() / name, out.parent / name})
        if any(folder.is_relative_to(out) for folder in folders):
            raise UserError(f"{out} would hold the confidential history of draws; choose another folder")
        return History(tuple(folders), remedy)

    def refuse_repeat(self, claim: Claim) -> None:
        """Refuse what `record` would refuse now. This writes and reserves nothing."""
        for path in self._paths(claim.names):
            if path.exists():
                self._refuse_other_run(path, claim)

    def record(self, claim: Claim, may_repeat: bool) -> None:
        """Record a draw before it is made. Only one run can create a file, so of two at once one loses."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        content, created = _encode(run_id=claim.run.id, out=str(claim.run.out), time=now), []
        try:
            for path in self._paths(claim.names):
                if _create(path, content):
                    created.append(path)
                elif not may_repeat:
                    self._refuse_other_run(path, claim)
        except (UserError, OSError) as error:
            if may_repeat:  # A ledger may have been charged, so the run must go on.
                return
            for path in created:
                path.unlink()
            if isinstance(error, UserError):
                raise
            raise UserError(
                f"cannot record the draw in {path.parent}: {error.strerror}. Nothing was drawn. Set "
                "XDG_STATE_HOME to a lasting folder that you can write to, or name a privacy.ledger"
            ) from None

    def record_input(self, figures: str, fingerprint: str) -> None:
        """`figures` is a hash of what was drawn, so it follows a release that is moved or re-processed."""
        with suppress(UserError, OSError):  # The noise is drawn, so nothing may stop the run.
            for path in self._paths([_name("input", figures, fingerprint), _name("figures", figures)]):
                _create(path, _encode())

    def knows(self, figures: str) -> bool:
        return any(path.exists() for path in self._paths([_name("figures", figures)]))

    def came_from(self, figures: str, fingerprint: str) -> bool:
        return any(path.exists() for path in self._paths([_name("input", figures, fingerprint)]))

    def _paths(self, names: Sequence[str]) -> list[Path]:
        return [folder / name for folder in self.folders for name in names]

    def _refuse_other_run(self, path: Path, claim: Claim) -> None:
        try:
            first = json.loads(path.read_bytes())
            if first["run_id"] == claim.run.id:
                return
            found = f"for {first['out']}, on {first['time'][:10]}"
            remedy = self.remedy.format(out=first["out"])
        except (ValueError, KeyError, TypeError):
            found, remedy = f"as the damaged file {path} records", ""
        raise UserError(
            f"this pipeline has drawn noise on this input already, {found}. A second draw would spend the "
            f"budget twice, so nothing was drawn. {remedy}To spend it again on purpose, give "
            "--draw-again (in Python, draw_again=True), or name a privacy.ledger, which adds up the draws "
            "from now on"
        )


def _state_folder() -> Path | None:
    """None if the user has no home, or cannot write there."""
    try:
        state = platformdirs.user_state_path("topdown").expanduser().resolve()
    except RuntimeError:
        return None
    nearest = next(each for each in (state, *state.parents) if os.path.lexists(each))
    return state if os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir() else None


def _create(path: Path, content: bytes) -> bool:
    """Returns whether the file is new."""
    make_private(path.parent)
    refuse_open(path.parent, "Set XDG_STATE_HOME to a folder on another one")
    try:
        create_exclusively(path, content)
    except FileExistsError:
        return False
    return True


def _name(kind: str, *content: object) -> str:
    return f"{kind}-{hashlib.sha256(json.dumps(content).encode()).hexdigest()}.json"


def _encode(**content: str) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **content}).encode()
