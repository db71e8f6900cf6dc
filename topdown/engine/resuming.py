"""Taking up an unfinished run. Once all is measured, it can do without the input, and change its settings."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from topdown.common.errors import UserError
from topdown.engine import refusals
from topdown.engine.counting import InputCounter
from topdown.engine.job import Job
from topdown.engine.origins import RECORDED, FromRelease
from topdown.engine.workspace import Journal, Workspace
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design
from topdown.privacy.proposal import DRAWS
from topdown.privacy.store import receipt_of
from topdown.release import manifest
from topdown.release.ancestry import statement_of
from topdown.release.reader import Release

_PROVENANCE = ("ties", "measurements_from", RECORDED)
_log = logging.getLogger("topdown")


@dataclass(frozen=True, eq=False)
class FromUnfinished(FromRelease):
    """A run goes on from what it has measured. Each draw has its receipt, so none is copied."""

    journal: Journal

    @staticmethod
    def find(design: Design, workspace: Workspace) -> "FromUnfinished | None":
        """Only where the input is gone. While it is there, it is read, so that a change to it is noticed."""
        if (
            workspace.finished
            or refusals.is_there(design.pipeline.input)
            or not (journal := workspace.journal())
        ):
            return None
        head = workspace.head(journal)
        if head is None or not _all_drawn(workspace.receipts(journal), journal, design):
            return None
        measured = Release(workspace.out, head)
        return FromUnfinished(design, measured, statement_of(measured), journal)

    @property
    def provenance(self) -> dict[str, Any]:
        return {key: value for key, value in self.measurements.manifest.items() if key in _PROVENANCE}

    def read(self, job: Job, batched: BatchedGeography, run_id: str, counter: InputCounter) -> dict[str, str]:
        _log.warning("There is no input, and none is needed: the run is finished from its own measurements.")
        return self.journal.fingerprints


def resumed(workspace: Workspace, design: Design) -> Journal | None:
    """The journal of this pipeline's unfinished run, if there is one. Any other work is left alone."""
    journal = workspace.journal()
    if not journal:
        refusals.refuse_unjournalled(workspace)
        return None
    refusals.refuse_lost_draws(workspace, journal)
    pipeline = manifest.public_pipeline(design.pipeline)
    refusals.refuse_other_pipeline(workspace, *map(_without_settings, (journal.pipeline, pipeline)))
    changed = ", ".join(manifest.differences(journal.pipeline, pipeline))
    if changed and not _all_drawn(workspace.receipts(journal), journal, design):
        raise UserError(
            f"the pipeline has changed (in {changed}), and the run in {workspace.out} has not measured "
            "everything yet. Run it as it began. Once it is measuring no more, you may stop it and change "
            "postprocess and the if_any rules, at no cost in budget"
        )
    _log.info("Resuming the run in %s%s", workspace.out, f", with other {changed}" if changed else "")
    if journal.out != str(workspace.out):
        _log.warning(
            "This run began in %s. If it is also finished there, the two spend the budget twice, so a "
            "ledger charges each that reads the input.",
            journal.out,
        )
    return journal


def goes_on(workspace: Workspace, journal: Journal, design: Design) -> bool:
    """Whether a resumed run only completes a draw that has begun. A copy would make a second one."""
    if _all_drawn(workspace.receipts(journal), journal, design):
        return True
    copied = journal.out != str(workspace.out) and Path(journal.out).exists()
    return workspace.has_drawn(journal) and not copied


def _without_settings(pipeline: dict[str, Any]) -> dict[str, Any]:
    """A public pipeline less what only post-processing uses."""
    constraints = [each for each in pipeline["constraints"] if "if_any" not in each]
    return pipeline | {"postprocess": None, "constraints": constraints}


def _all_drawn(receipts: Path, journal: Journal, design: Design) -> bool:
    return all(
        receipt_of(receipts, draw, depth, number).exists()
        for depth, starts in enumerate(journal.batches)
        for draw in DRAWS
        if draw == "measurements" or design.budget.queries(draw, depth)
        for number in range(len(starts))
    )
