"""When a run may not use its folder: the folder holds other work, or a resumed run has changed."""

import os
from pathlib import Path
from typing import Any

from topdown.common.errors import CheckError, UserError
from topdown.engine.origins import Origin
from topdown.engine.workspace import Journal, Workspace
from topdown.pipeline.model import Pipeline
from topdown.release import manifest
from topdown.release.clutter import is_clutter
from topdown.release.reader import Release


def refuse_nested(out: Path, pipeline: Pipeline) -> None:
    """No release may hold a ledger, or the confidential scratch folder that lies beside `out`."""
    if pipeline.privacy.ledger and out in pipeline.privacy.ledger.path.resolve().parents:
        raise UserError(f"privacy.ledger.path: {pipeline.privacy.ledger.path} lies inside the release {out}")
    if folder := manifest.release_around(out.parent):
        raise UserError(f"{out} lies inside the release {folder}; choose another folder")


def refuse_unjournalled(workspace: Workspace) -> None:
    """A new run needs an empty folder, and no trace of an earlier one."""
    out = workspace.out
    if workspace.begun or (out / "measurements").is_dir():
        raise UserError(
            f"{out} holds an unfinished run, but its journal in {workspace.folder} is missing. Without it "
            "there is no telling what was drawn, so nothing is resumed or overwritten. Restore the journal, "
            "or choose another folder, at the price of a new budget"
        )
    if out.exists() and not os.access(out, os.R_OK | os.W_OK | os.X_OK):
        raise UserError(f"no permission to write in {out}")
    if out.exists() and not all(map(is_clutter, out.iterdir())):
        raise UserError(f"{out} is not empty, and is never overwritten; choose another folder")


def refuse_lost_draws(workspace: Workspace, journal: Journal) -> None:
    """The folder is not made anew, so that a backup can be moved into its place."""
    if not workspace.out.exists() and any(workspace.receipts(journal).iterdir()):
        raise CheckError(
            f"{workspace.out} held measurements, but is now missing. Drawing them again would spend the "
            "budget twice. Restore the folder from a backup, or start a new release in another folder, at "
            "the price of a new budget"
        )


def refuse_other_pipeline(workspace: Workspace, before: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := manifest.differences(before, now):
        raise _changed(workspace, "pipeline", f" (in {', '.join(changed)})")


def refuse_other_sources(workspace: Workspace, journal: Journal, fingerprints: dict[str, str]) -> None:
    if fingerprints.keys() != journal.fingerprints.keys():
        raise _changed(workspace, "source of measurements")
    for name, fingerprint in fingerprints.items():
        if fingerprint != journal.fingerprints[name]:
            raise _changed(workspace, name)


def refuse_other_release(release: Release, origin: Origin) -> None:
    """A finished release answers only the command that made it, as far as its manifest can tell."""
    stored = release.manifest
    if not isinstance(stored.get("pipeline"), dict) or "private" not in stored:
        what = f"a {manifest.NAME} that is not a release's"
    elif changed := manifest.differences(
        stored["pipeline"], manifest.public_pipeline(origin.design.pipeline)
    ):
        what = f"the release of another pipeline, which differs in {', '.join(changed)}"
    elif release.private != origin.private:
        what = f"a release made {'without' if release.private else 'with'} a seed"
    elif any(stored.get(key) != origin.provenance.get(key) for key in ("ties", "measurements_from")):
        what = "a release made from other measurements or other earlier releases"
    else:
        return
    raise UserError(f"{release.folder} holds {what}. It is never overwritten; choose another folder")


def _changed(workspace: Workspace, name: str, where: str = "") -> UserError:
    other_way = " If all is measured, you can also finish with --set input=null." if name == "input" else ""
    return UserError(
        f"the {name} has changed{where} since the run in {workspace.out} began, so it cannot be resumed. "
        f"Restore the {name}.{other_way} Or start anew at the price of a new budget: choose another folder, "
        f"or delete both that one and {workspace.folder}"
    )
