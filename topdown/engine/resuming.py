"""What a folder holds already, and whether a run may go on from it.

An unfinished run is taken up only with the pipeline and the sources that it began with. Once all is measured,
it can do without the input, and change its settings. A finished release is never overwritten.
"""

import hashlib
import logging
import os
import secrets
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from topdown.common.arrays import Counts
from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import progress
from topdown.engine.counting import InputCounter
from topdown.engine.history import History
from topdown.engine.workspace import Journal, Workspace
from topdown.geography.tree import Geography
from topdown.inputs.cells import with_household_columns
from topdown.inputs.geography import read_geography
from topdown.inputs.layout import as_chosen_before
from topdown.inputs.records import read_input
from topdown.inputs.reports import read_reports
from topdown.pipeline.design import Design
from topdown.pipeline.households import counting_everybody
from topdown.pipeline.model import Pipeline
from topdown.privacy.measure import InputRows
from topdown.reading.sources import Joined, TableFile
from topdown.release import manifest
from topdown.release.checks import is_clutter
from topdown.release.products import read_shares
from topdown.release.reader import Release
from topdown.release.statistics import figures_of

RECORDED = "input_recorded"
"""The manifest's key that says that its maker's history knows the input. Early releases lack it."""
_log = logging.getLogger("topdown")


def as_measured_before(pipeline: Pipeline, place: Workspace) -> Pipeline:
    """The pipeline with the choices and the join of any release or unfinished run in that place.

    The join is what the files' headings say, while they are there. Without them no noise can be drawn.
    """
    stored: dict[str, Any] = {}
    with suppress(CheckError, UserError, OSError):  # A fault there is reported when it is opened.
        if journal := place.journal():
            stored = journal.pipeline
        else:
            stored = dict(manifest.declared_pipeline(manifest.read_manifest(place.out)) or {})
    pipeline = with_household_columns(pipeline, warn=False)  # A run that needs the files fails on reading.
    joined = Joined.model_validate(stored["joined"]) if stored.get("joined") else None
    if joined and not (pipeline.joined and pipeline.joined.everybody):
        pipeline = _joined_as(pipeline, joined.model_copy(update={"everybody": False}))
    if not joined or joined.everybody:  # A run that began without those past the cap ends without them.
        pipeline = counting_everybody(pipeline)
    with suppress(ValueError, KeyError, TypeError):  # What is no pipeline is refused when it is opened.
        pipeline = as_chosen_before(pipeline, manifest.restore_pipeline(stored))
    return pipeline


def _joined_as(pipeline: Pipeline, joined: Joined) -> Pipeline:
    source, own = pipeline.input, pipeline.joined
    if source and not (source.households and source.households.columns is None):
        # A run that began with no noise for a promoted head ends as it began, and its statement says so.
        fits = own is not None and joined == own.model_copy(update={"promoted": (), "promoted_sums": ()})
    else:
        fits = own is None or (own.record, own.max_persons) == (joined.record, joined.max_persons)
    return pipeline.model_copy(update={"joined": joined}) if fits else pipeline


def refuse_folder(out: Path, pipeline: Pipeline, products: Sequence[str]) -> None:
    """No release may hold a ledger, or the confidential scratch folder that lies beside `out`.

    A folder for `products` is new or empty, unless it holds these.
    """
    if pipeline.privacy.ledger and out in pipeline.privacy.ledger.path.resolve().parents:
        raise UserError(f"privacy.ledger.path: {pipeline.privacy.ledger.path} lies inside the release {out}")
    if folder := manifest.release_around(out.parent):
        raise UserError(f"{out} lies inside the release {folder}; choose another folder")
    if not products:
        return
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, not a folder")
    held = list(read_shares(out))
    for leftover in out.glob(f".{manifest.PRODUCTS}.*"):  # Of a run that was killed as it wrote the list.
        leftover.unlink()
    if not held:
        _refuse_unjournalled(Workspace(out))
    elif held != list(products):
        raise UserError(
            f"{out} holds the products {', '.join(held)}, and is never overwritten; choose another folder"
        )


def _refuse_unjournalled(workspace: Workspace) -> None:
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


def resumed(workspace: Workspace, design: Design) -> Journal | None:
    """The journal of this pipeline's unfinished run, if there is one. Any other work is left alone."""
    journal, out = workspace.journal(), workspace.out
    if not journal:
        _refuse_unjournalled(workspace)
        return None
    if not out.exists() and workspace.has_drawn(journal):  # It is not made anew, so a backup can be moved in.
        raise CheckError(
            f"{out} held measurements, but is now missing. Drawing them again would spend the "
            "budget twice. Restore the folder from a backup, or start a new release in another folder, at "
            "the price of a new budget"
        )
    pipeline = manifest.public_pipeline(design.pipeline)
    if changed := _measured_differences(journal.pipeline, pipeline, ["postprocess"]):
        raise _changed(workspace, "pipeline", f" (in {changed})")
    settings = ", ".join(manifest.differences(journal.pipeline, pipeline))
    if settings and not all_drawn(workspace, journal, design):
        raise UserError(
            f"the pipeline has changed (in {settings}), and the run in {out} has not measured "
            "everything yet. Run it as it began. Once it is measuring no more, you may stop it and change "
            "postprocess and the if_any rules, at no cost in budget"
        )
    _log.info("Resuming the run in %s%s", out, f", with other {settings}" if settings else "")
    if journal.out != str(out):
        _log.warning(
            "This run began in %s. If it is also finished there, the two spend the budget twice, so a "
            "ledger charges each that reads the input.",
            journal.out,
        )
    return journal


def _measured_differences(first: dict[str, Any], second: dict[str, Any], free: Sequence[str]) -> str:
    """The sections in which two public pipelines differ, but for the `free` ones and the if_any rules."""

    def measured(public: dict[str, Any]) -> dict[str, Any]:
        constraints = [each for each in public["constraints"] if "if_any" not in each]
        return {key: value for key, value in public.items() if key not in free} | {"constraints": constraints}

    return ", ".join(manifest.differences(measured(first), measured(second)))


def refuse_other_sources(workspace: Workspace, journal: Journal, fingerprints: dict[str, str]) -> None:
    if fingerprints.keys() != journal.fingerprints.keys():
        raise _changed(workspace, "source of measurements")
    for name, fingerprint in fingerprints.items():
        if fingerprint != journal.fingerprints[name]:
            raise _changed(workspace, name)


def _changed(workspace: Workspace, name: str, where: str = "") -> UserError:
    other_way = " If all is measured, you can also finish with --set input=null." if name == "input" else ""
    return UserError(
        f"the {name} has changed{where} since the run in {workspace.out} began, so it cannot be resumed. "
        f"Restore the {name}.{other_way} Or start anew at the price of a new budget: choose another folder, "
        f"or delete both that one and {workspace.folder}"
    )


def all_drawn(workspace: Workspace, journal: Journal, design: Design) -> bool:
    return all(
        workspace.run(journal).receipt(draw, depth, number).exists()
        for depth, starts in enumerate(journal.batches)
        for draw in design.budget.draws(depth)
        for number in range(len(starts))
    )


def goes_on(workspace: Workspace, journal: Journal, design: Design) -> bool:
    """Whether a resumed run only completes a draw that has begun. A copy would make a second one."""
    copied = journal.out != str(workspace.out) and Path(journal.out).exists()
    return all_drawn(workspace, journal, design) or (workspace.has_drawn(journal) and not copied)


def own_measurements(workspace: Workspace, design: Design) -> Release | None:
    """Those of an unfinished run that has drawn all and lost its input. While the input is there, it is read,
    so that a change to it is noticed."""
    if workspace.finished or is_there(design.pipeline.input) or not (journal := workspace.journal()):
        return None
    head = workspace.head(journal)
    return Release(workspace.out, head) if head and all_drawn(workspace, journal, design) else None


def other_measurements(folder: Path, pipeline: Pipeline, product: bool) -> Release:
    """The finished release in the folder, if it measured what the pipeline would."""
    place = Workspace(folder.resolve(), product)
    if place.begun and not place.finished:
        raise UserError(
            f"{folder} is not a finished release. If all is measured, finish it with the settings that you "
            f"want, at no cost in budget: give --out {folder.parent if product else folder}, and no "
            "--measurements"
        )
    release = Release.open(folder)
    declared = manifest.restore_pipeline(manifest.declared_pipeline(release.manifest))
    ours, theirs = manifest.public_pipeline(pipeline), manifest.public_pipeline(declared)
    ours["privacy"].pop("ledger", None)
    if changed := _measured_differences(ours, theirs, ["postprocess", "labels", "tables", "targets"]):
        raise UserError(
            f"{folder} was measured with other {changed}; to use its measurements, only "
            "postprocess, if_any rules, labels, tables and targets may differ. In a pipeline with no "
            "queries, the tables decide what is measured, so give new ones to export --tables instead"
        )
    return release


def refuse_other_release(
    release: Release, pipeline: Pipeline, private: bool, sources: Mapping[str, object]
) -> None:
    """A finished release answers only the command that made it, as far as its manifest can tell."""
    stored = release.manifest
    if not isinstance(stored.get("pipeline"), dict) or "private" not in stored:
        what = f"a {manifest.NAME} that is not a release's"
    elif changed := manifest.differences(
        manifest.declared_pipeline(stored), manifest.public_pipeline(pipeline)
    ):
        what = f"the release of another pipeline, which differs in {', '.join(changed)}"
    elif release.private != private:
        what = f"a release made {'without' if release.private else 'with'} a seed"
    elif any(stored.get(key) != expected for key, expected in sources.items()):
        what = "a release made from other measurements or other earlier releases"
    else:
        return
    raise UserError(f"{release.folder} holds {what}. It is never overwritten; choose another folder")


def refuse_other_input(release: Release, pipeline: Pipeline, history: History, workspace: Workspace) -> None:
    """Old figures answer only the input that they were drawn on. Where there is no input, none has changed.

    The release may hold no digest of its input, so only the history of the user who made it can tell.
    """
    figures, reused = figures_of(release.manifest), release.folder != workspace.out
    other_way = (
        "To use its measurements without regard to the input, add --set input=null"
        if reused
        else f"To check that release as it is, run topdown verify {release.folder}"
    )
    known = history.knows(figures)
    # Measurements from before there was a history can be compared with nothing, and must stay usable.
    if not is_there(pipeline.input) or (reused and not known and RECORDED not in release.manifest):
        _log.warning("No input was read: the figures are of the input that %s was made from.", release.folder)
        return
    if not known:
        raise UserError(
            f"this user's history of draws does not know {release.folder}, so there is no telling whether "
            f"the input has changed since it was made. {other_way}"
        )
    try:
        changed = _what_changed(release, pipeline, history, workspace)
    except UserError as error:
        raise UserError(
            f"{error}\nThe input was read to compare it with {release.folder}. {other_way}"
        ) from None
    if changed:
        raise UserError(
            f"the {changed} has changed since {release.folder} was made, and its figures are those of the "
            f"old {changed}. For new figures, at the price of a new budget, choose another folder and give "
            f"no --measurements. {other_way}"
        )


def _what_changed(release: Release, pipeline: Pipeline, history: History, workspace: Workspace) -> str | None:
    geography = release.geography
    if is_there(pipeline.geography):
        of_input = list(filter(None, [pipeline.populated_column]))
        tables = (each.table.drop_columns(of_input) for each in (read_geography(pipeline), geography))
        if len(set(map(hash_table, tables))) > 1:
            return "geography"
    counter = InputCounter(pipeline, geography)
    scratch = workspace.folder / secrets.token_hex(4) / "confidential"
    scratch.mkdir(mode=0o700, parents=True)
    for _ in read_counting(pipeline, geography, scratch, counter):
        pass
    return None if history.came_from(figures_of(release.manifest), counter.fingerprint) else "input"


def is_there(source: TableFile | None) -> bool:
    path = source.path if source else None
    if not isinstance(path, Path):
        return path is not None
    return path.exists() or bool(glob(str(path), recursive=True))  # noqa: PTH207


def read_counting(
    pipeline: Pipeline, geography: Geography, scratch: Path, counter: InputCounter
) -> Generator[Counts | InputRows, None, None]:
    """The input's chunks, each counted on its way. `scratch` is a confidential folder."""
    source = pipeline.input
    chunks: Iterable[Counts | InputRows] = (
        read_reports(pipeline, source, geography)
        if source and source.reports
        else read_input(pipeline, geography, scratch)
    )
    with progress("Reading the input") as advance:
        for chunk in chunks:
            counter.add(chunk)
            yield chunk
            advance()


def hash_table(table: pa.Table) -> str:
    """A hash of the values, which does not depend on how a library lays them out."""
    digest = hashlib.sha256()
    for batch in table.to_batches(max_chunksize=100_000):
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(batch, sink, pyarrow.csv.WriteOptions(include_header=False))
        digest.update(sink.getvalue())
    return digest.hexdigest()
