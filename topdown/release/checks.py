"""The checks on a release. They use plain sums, and none of the machinery that made the tables."""

import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import pyarrow as pa

from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import Scheduler
from topdown.common.terminal import printable
from topdown.geography.batches import Batch
from topdown.pipeline.statistics import KINDS
from topdown.privacy.measure import populated
from topdown.privacy.mechanisms import Refused
from topdown.privacy.proposal import check_budget
from topdown.privacy.statement import state
from topdown.release.manifest import NAME, list_files
from topdown.release.parts import Parts, Tables
from topdown.release.reader import GEOGRAPHY, Release, exact_kinds
from topdown.release.statistics import declare, fitted_at, stored


def _check_claims(release: Release) -> None:
    """The stated noise is the pipeline's, the kernel accepts it, and the statement is the kernel's.

    Its sentences are not compared, as a later version may word them otherwise.
    """
    manifest, budget = release.manifest, release.design.budget
    expected, privacy = declare(release.pipeline, budget), manifest["privacy"]
    for found, wanted in zip(manifest["queries"], expected["queries"], strict=True):
        if {**found, "variance": None} != {**wanted, "variance": None}:
            raise CheckError(
                f"{NAME}: the noise of {wanted['level']} {wanted['query']} is not the pipeline's"
            )
    for key in (*KINDS, "members"):
        if manifest.get(key) != expected.get(key):
            raise CheckError(f"{NAME}: the noise of the {key} is not the pipeline's")
    try:
        check_budget(budget)
        statement = state(budget, privacy.get("ancestors", []), privacy.get("ledger_charged"))
    except (Refused, UserError) as error:
        raise CheckError(f"{NAME}: {error}") from None
    if "record" not in privacy:  # The first releases of format 2 left it out.
        del statement["record"]
    for key in statement if "ancestors" in privacy else _FORMAT_1_KEYS:
        if privacy.get(key) != statement[key]:
            raise CheckError(f"{NAME}: privacy.{key} should be {statement[key]}")
    if manifest["ties"] and privacy.get("ancestors") == []:
        raise CheckError(f"{NAME}: privacy.ancestors leaves out the releases that this one is tied to")


def is_clutter(path: Path) -> bool:
    """Whether a desktop left the file, as it does in any folder that it shows or copies."""
    named = any(fnmatchcase(path.name.lower(), each) for each in (*_MACOS, *_WINDOWS, *_KDE))
    return named and path.is_file() and not path.is_symlink()


def _pass_over_clutter(folder: Path, names: Iterable[str]) -> set[str]:
    """These files of the folder without the clutter, of which the user is told."""
    found = set(names)
    if clutter := sorted(name for name in found if is_clutter(folder / name)):
        logging.getLogger("topdown").warning(
            "Passed over %s%s in %s. A desktop leaves such files. They are not the release's and are not "
            "checked, so leave them out when you publish.",
            printable(clutter[0]),
            f" and {len(clutter) - 1} more" if clutter[1:] else "",
            folder,
        )
    return found.difference(clutter)


CHECKS = ("hashes", "budget arithmetic", "measurements", "integers", "sums", "invariants", "constraints")
_FORMAT_1_KEYS = ("rho", "epsilon", "delta", "exact", "neighbours", "records_per_person", "invariants")
_MACOS = (".ds_store", "._*", ".localized", "icon\r")
_WINDOWS = ("thumbs.db", "ehthumbs.db", "desktop.ini", "*:zone.identifier")
_KDE = (".directory",)


def check_release(release: Release, workers: int) -> None:
    """Raise a `CheckError` at the first fault."""
    try:
        _check_claims(release)
        _check_listing(release)
        Scheduler(threads=workers).over("Verifying", release.batched.all, _check_batch, release, "merging")
        _check_populated(release)
    except (KeyError, IndexError, TypeError, ValueError, ArithmeticError, pa.ArrowException) as error:
        raise CheckError(f"{release.folder} is malformed: {type(error).__name__}: {error}") from error


def _check_populated(release: Release) -> None:
    for name in release.pipeline.populated[-1:]:
        ids, areas = release.geography.areas_of(name)
        stated = release.geography.table[release.pipeline.populated_column].to_numpy()
        if (wrong := populated(release.smallest_counts(), areas) != stated).any():
            raise CheckError(f"{name} {ids[areas[wrong.argmax()]]} breaks the invariant populated")


def _check_listing(release: Release) -> None:
    """The folder, the manifest and the batches name the same files. Each is hashed as it is read."""
    parts, rules = Parts(Path(), release.pipeline.levels, release.format_version), release.design.rules
    if any(starts[0] != 0 or sorted(set(starts)) != list(starts) for starts in release.batched.starts):
        raise CheckError(f"{NAME}: the batches do not cover the areas")
    expected = {GEOGRAPHY}
    for batch in release.batched.all:
        kinds = [
            *release.design.budget.draws(batch.depth),
            *exact_kinds(rules, batch),
            *(each.fitted for each in fitted_at(release.design, batch.depth, release.format_version)),
        ]
        expected |= {parts.path(kind, batch).as_posix() for kind in kinds}
    found = _pass_over_clutter(release.folder, list_files(release.folder)) - {NAME}
    listed = set(release.manifest["files"])
    faults = {
        "is not listed in the manifest": found - listed,
        "is missing": (listed | expected) - found,
        "does not belong in a release": listed - expected,
    }
    for fault, names in faults.items():
        if names:
            raise CheckError(f"{release.folder / min(names)} {fault}")


def _check_batch(release: Release, batch: Batch, *children: dict[str, Tables]) -> dict[str, Tables]:
    """Check a batch against its children. Returns each statistic's tables, added up by parent."""
    areas = release.batched.areas(batch)
    return {
        statistic.draw: statistic.check(release, areas, [child[statistic.draw] for child in children])
        for statistic in stored(release.pipeline).values()
    }
