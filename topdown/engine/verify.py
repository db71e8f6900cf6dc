"""`topdown verify`: check a release, and if asked make its tables again with a run's own stages."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import worker_count
from topdown.engine.cluster import open_scheduler, processes_for
from topdown.engine.costs import check_disk, estimate_costs
from topdown.engine.stages import Stages
from topdown.engine.storage import Job
from topdown.geography.batches import Batch
from topdown.pipeline.model import PathName
from topdown.pipeline.products import PLAIN
from topdown.release.borrowing import borrowed_answers
from topdown.release.checks import CHECKS, check_release, is_clutter
from topdown.release.manifest import NAME, PRODUCTS, read_manifest, versions
from topdown.release.parts import difference
from topdown.release.products import check_together, open_products, read_shares
from topdown.release.reader import Release
from topdown.release.statistics import fitted_at
from topdown.release.summary import SEEDED, Summary, summarise, summarise_all

_log = logging.getLogger("topdown")


@dataclass(frozen=True, kw_only=True, repr=False)
class Replayed(Summary):
    """`distances` gives each level's sum, over areas and cells, of |published - replayed|."""

    distances: Mapping[str, int]

    def __str__(self) -> str:
        outcome = _apart(self.distances) if any(self.distances.values()) else "identical tables"
        return f"{super().__str__()}\nReplay      {outcome}"


def verify(
    folder: PathName, *, tied_to: Sequence[PathName] = (), replay: bool = False, workers: int | None = None
) -> Summary:
    """Check a release from its folder alone, and raise a `CheckError` at the first fault.

    A tied release holds the counts that it borrowed. Give the earlier releases as `tied_to` to check that
    those counts are really theirs. With `replay`, the tables are made again from the measurements, and
    the result also has `distances`. A distance is a fault only on the release's own versions and platform.
    A folder of products is checked whole, with the ties between them.
    """
    shares = read_shares(Path(folder))
    releases = {
        name: Release(Path(folder, name), read_manifest(Path(folder, name))) for name in shares or [PLAIN]
    }
    parts = {name: _verify(each, tied_to, replay, workers) for name, each in releases.items()}
    summary = summarise_all(Path(folder), releases, parts)
    if shares:
        _check_whole(Path(folder), releases)
        passed = [check for check in summary.checks if all(check in each.checks for each in parts.values())]
        summary = replace(summary, checks=(*passed, "ties between products"))
        if isinstance(summary, Replayed):
            replays = [each.distances for each in parts.values() if isinstance(each, Replayed)]
            summary = replace(
                summary, distances={level: sum(own[level] for own in replays) for level in summary.distances}
            )
    if not summary.private:
        _log.warning(SEEDED)
    return summary


def _check_whole(folder: Path, releases: Mapping[str, Release]) -> None:
    for path in folder.iterdir():
        if path.name not in (PRODUCTS, *releases) and not is_clutter(path):
            raise CheckError(f"{path} is not listed in {PRODUCTS}")
    check_together(releases)
    for release in releases.values():
        if release.manifest["ties"] and all("product" in tie for tie in release.manifest["ties"]):
            _check_ties(release, list(releases.values()))


def _verify(release: Release, tied_to: Sequence[PathName], replay: bool, workers: int | None) -> Summary:
    check_release(release, worker_count(workers))
    checks: tuple[str, ...] = CHECKS
    if tied_to and release.design.rules.borrowed:
        _check_ties(
            release,
            [*(each for other in tied_to for each in open_products(other).values()), *_fellows(release)],
        )
        checks += ("ties to earlier releases",)
    if not replay:
        return summarise(release, checks)
    distances = _replay(release, workers)
    checks += () if any(distances.values()) else ("replay",)
    return Replayed(**vars(summarise(release, checks)), distances=distances)


def _fellows(release: Release) -> list[Release]:
    """The products of the folder that holds the release, if it is one of several."""
    around = release.folder.resolve().parent
    return [Release.open(around / name) for name in read_shares(around)]


def _replay(release: Release, workers: int | None) -> dict[str, int]:
    theirs, ours = release.manifest.get("versions"), versions()
    if not isinstance(theirs, dict):
        raise CheckError(f"{release.folder / NAME} names no versions")
    distances = _replay_distances(release, workers)
    if any(distances.values()):
        other = [
            f"{name} {theirs.get(name)!r} (here {ours[name]!r})"
            for name in ours
            if theirs.get(name) != ours[name]
        ]
        if not other:
            raise CheckError(
                f"{release.folder}: its measurements do not give its tables; {_apart(distances)}"
            )
        _log.warning(
            "The replay gave other tables, so it confirms nothing. The release says that it was made "
            "with %s; replay it there.",
            ", ".join(other),
        )
    return distances


def _apart(distances: Mapping[str, int]) -> str:
    return "the L1 distance is " + ", ".join(
        f"{distance:,} at {level}" for level, distance in distances.items()
    )


def _check_ties(release: Release, others: Sequence[Release]) -> None:
    known, sources = {other.identity: other for other in others}, []
    for tie in release.manifest["ties"]:
        if tie["manifest_sha256"] not in known:
            raise CheckError(
                f"{release.folder}: {tie['name']} comes from a release that is not among those given"
            )
        sources.append(known[tie["manifest_sha256"]])
    try:
        theirs = borrowed_answers(release.design.rules, release.geography, sources)
    except UserError as error:
        raise CheckError(str(error)) from None
    for batch in release.batched.batches[-1]:
        if (release.facts(release.batched.areas(batch)).borrowed != theirs(batch)).any():
            raise CheckError(f"{release.part('ties', batch)} differs from the earlier release")
    if release.private and not all(source.private for source in sources):
        raise CheckError(f"{release.folder} is marked private, but is tied to a seeded release")


def _replay_distances(release: Release, workers: int | None) -> dict[str, int]:
    """For each level, the sum over areas and cells of |published - replayed|. The release is only read."""
    batched, costs = release.batched, estimate_costs(release.design, release.batched)
    with TemporaryDirectory(prefix="topdown-replay-") as folder:
        check_disk(Path(folder), costs.scratch_bytes)
        job = Job(
            release.folder.resolve(),
            Path(folder),
            json.dumps(release.manifest["pipeline"]),
            release.format_version,
        )
        with open_scheduler(processes_for(costs, workers), folder=Path(folder)) as scheduler:
            stages = Stages(job, batched, scheduler)
            stages.prepare()
            stages.adopt_facts(release)
            try:
                stages.bound()
            except UserError as error:
                raise CheckError(f"{release.folder} cannot be replayed: {error}") from None
            stages.postprocess(release.manifest)
            distances = scheduler.over("Comparing", batched.all, _distance, job)
    return {
        level: sum(distances[batch] for batch in batches)
        for level, batches in zip(release.pipeline.levels, batched.batches, strict=True)
    }


def _distance(job: Job, batch: Batch) -> int:
    """How far a batch's staged tables are from the release's. Sums count in units, medians in places."""
    design, areas, distance = job.design, job.areas(batch), 0
    for each in fitted_at(design, batch.depth, job.format_version):
        published = each.read(job.published.path(each.fitted, batch), design, areas)
        replayed = each.read(job.staged.path(each.fitted, batch), design, areas)
        for name, table in published.items():
            distance += int(np.abs(difference(table, replayed[name]).counts).sum())
    return distance
