"""`topdown verify`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from topdown.arrays import Counts
from topdown.errors import CheckError, UserError
from topdown.pipeline.load import PathName
from topdown.release.checks import CHECKS, check_release
from topdown.release.manifest import read_manifest
from topdown.release.reader import Release
from topdown.release.summary import SEEDED, Summary, summarise
from topdown.release.ties import borrow
from topdown.schedule import worker_count


def verify(folder: PathName, *, tied_to: Sequence[PathName] = (), workers: int | None = None) -> Summary:
    """Check a release from its folder alone, and raise a `CheckError` at the first fault.

    A tied release holds the counts that it borrowed. Give the earlier releases as `tied_to` to check that
    those counts are really theirs.
    """
    release = Release(Path(folder), read_manifest(Path(folder)))
    check_release(release, worker_count(workers))
    checks: tuple[str, ...] = CHECKS
    if tied_to and release.design.rules.borrowed:
        _check_ties(release, [Release.open(each) for each in tied_to])
        checks += ("ties to earlier releases",)
    if not release.private:
        logging.getLogger("topdown").warning(SEEDED)
    return summarise(release, checks)


def _check_ties(release: Release, others: Sequence[Release]) -> None:
    known, sources = {other.identity: other for other in others}, []
    for tie in release.manifest["ties"]:
        if tie["manifest_sha256"] not in known:
            raise CheckError(
                f"{release.folder}: {tie['name']} comes from a release that is not among those given"
            )
        sources.append(known[tie["manifest_sha256"]])
    try:
        theirs = Counts.join(list(borrow(release.design.rules, release.geography, sources))).summed()
    except UserError as error:
        raise CheckError(str(error)) from None
    for batch in release.atlas.batches[-1]:
        ours = release.facts(release.atlas.areas(batch)).borrowed
        size = ours.shape[1]
        if (ours != theirs.between(batch.start, batch.stop).margin(len(batch), np.arange(size), size)).any():
            raise CheckError(f"{release.part('ties', batch)} differs from the earlier release")
    if release.private and not all(source.private for source in sources):
        raise CheckError(f"{release.folder} is marked private, but is tied to a seeded release")
