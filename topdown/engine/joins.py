"""What a run takes from what was measured before: its join, whose files may be gone, and its queries."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from topdown.common.errors import CheckError, UserError
from topdown.engine.workspace import Workspace
from topdown.inputs.headings import with_headings
from topdown.pipeline.default_queries import with_earlier_choice
from topdown.pipeline.households import Joined
from topdown.pipeline.load import PathName
from topdown.pipeline.model import Pipeline
from topdown.release.manifest import read_manifest, restore_pipeline


def with_known_join(pipeline: Pipeline, out: Path, measurements: PathName | None) -> Pipeline:
    """The pipeline with what its files' headings say or, without them, with what was measured before.

    No noise can be drawn on the second kind, as there is no input to read.
    """
    pipeline = with_headings(pipeline, warn=False)  # A run that needs the files fails when it reads them.
    source, own = pipeline.input, pipeline.joined
    stored = _stored_pipeline(Path(measurements or out).resolve()).get("joined")
    if not stored:
        return pipeline
    joined = Joined.model_validate(stored)
    if source and not (source.households and source.households.columns is None):
        # A run that began with no noise for a promoted head ends as it began, and its statement says so.
        fits = own is not None and joined == own.model_copy(update={"promoted": None, "promoted_sums": None})
    else:
        fits = own is None or (own.record, own.max_persons) == (joined.record, joined.max_persons)
    return pipeline.model_copy(update={"joined": joined}) if fits else pipeline


def with_known_queries(pipeline: Pipeline, out: Path, measurements: PathName | None) -> Pipeline:
    """The pipeline with the queries that were chosen for a run which it resumes or post-processes again."""
    if measurements is None and not Workspace(out).begun:
        return pipeline
    stored = _stored_pipeline(Path(measurements or out).resolve())
    return with_earlier_choice(pipeline, restore_pipeline(stored)) if stored else pipeline


def _stored_pipeline(folder: Path) -> dict[str, Any]:
    """That of the release or the unfinished run in a folder. A fault there is reported when it is opened."""
    with suppress(CheckError, UserError, OSError):
        journal = Workspace(folder).journal()
        return journal.pipeline if journal else dict(read_manifest(folder).get("pipeline") or {})
    return {}
