"""The checks on a release. They use plain sums, and none of the machinery that made the tables."""

import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import SupportsInt

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import Scheduler, upward_graph
from topdown.common.terminal import printable
from topdown.geography.batches import Areas, Batch
from topdown.pipeline.budget import variances
from topdown.pipeline.fields import Where
from topdown.pipeline.rules import first_broken, split_columns
from topdown.pipeline.statistics import sums_at
from topdown.privacy.mechanisms import Refused
from topdown.privacy.proposal import check_budget
from topdown.privacy.statement import state
from topdown.release.manifest import NAME, declare, list_files
from topdown.release.measurements import MeasurementLayout
from topdown.release.parts import Parts
from topdown.release.reader import GEOGRAPHY, Release, drawn_kinds, exact_kinds
from topdown.release.sum_parts import check_sums

_FORMAT_1_KEYS = ("rho", "epsilon", "delta", "exact", "neighbours", "records_per_person", "invariants")


def check_claims(release: Release) -> None:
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
    for key in ("medians", "sums"):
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


_MACOS = (".ds_store", "._*", ".localized", "icon\r")
_WINDOWS = ("thumbs.db", "ehthumbs.db", "desktop.ini", "*:zone.identifier")
_KDE = (".directory",)


def is_clutter(path: Path) -> bool:
    named = any(fnmatchcase(path.name.lower(), each) for each in (*_MACOS, *_WINDOWS, *_KDE))
    return named and path.is_file() and not path.is_symlink()


def pass_over_clutter(folder: Path, names: Iterable[str]) -> set[str]:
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


def check_release(release: Release, workers: int) -> None:
    """Raise a `CheckError` at the first fault."""
    try:
        check_claims(release)
        _check_listing(release)
        graph = upward_graph("verify", release.batched.all, _check_batch, release, pass_results=True)
        Scheduler(threads=workers).run(
            "Verifying", graph, [f"verify-{batch.key}" for batch in release.batched.batches[0]]
        )
        check_sums(release, workers)
    except (KeyError, IndexError, TypeError, ValueError, ArithmeticError, pa.ArrowException) as error:
        raise CheckError(f"{release.folder} is malformed: {type(error).__name__}: {error}") from error


def _check_listing(release: Release) -> None:
    """The folder, the manifest and the batches name the same files. Each is hashed as it is read."""
    parts, rules = Parts(Path(), release.pipeline.levels), release.design.rules
    if any(starts[0] != 0 or sorted(set(starts)) != list(starts) for starts in release.batched.starts):
        raise CheckError(f"{NAME}: the batches do not cover the areas")
    expected = {GEOGRAPHY}
    for batch in release.batched.all:
        kinds = (*drawn_kinds(release.design.budget, batch), *exact_kinds(rules, batch))
        expected |= {parts.path(kind, batch).as_posix() for kind in ("counts", *kinds)}
        if sums_at(release.pipeline, batch.depth):
            expected.add(parts.path("fitted_sums", batch).as_posix())
    found = pass_over_clutter(release.folder, list_files(release.folder)) - {NAME}
    listed = set(release.manifest["files"])
    faults = {
        "is not listed in the manifest": found - listed,
        "is missing": (listed | expected) - found,
        "does not belong in a release": listed - expected,
    }
    for fault, names in faults.items():
        if names:
            raise CheckError(f"{release.folder / min(names)} {fault}")


def _check_batch(release: Release, batch: Batch, *children: Counts) -> Counts:
    """Check a batch against its children's sums, and return its own sums by parent."""
    areas, level = release.batched.areas(batch), release.pipeline.levels[batch.depth]
    _check_draws(release, areas)
    stored = release.counts(areas)
    published = stored.summed()
    if (stored.counts <= 0).any() or len(published.counts) != len(stored.counts):
        raise CheckError(f"counts of {level}: a count is not positive, or a row is repeated")
    counts = Counts.join(list(children)) if batch.children else published
    if batch.children:
        ids, official = areas.official
        wrong = Counts.join([counts.into(official), published._replace(counts=-published.counts)]).summed()
        if len(wrong.areas):
            raise CheckError(f"{level} {ids[int(wrong.areas[0])]} is not the sum of its children")
    _check_rules(release, areas, counts)
    return counts.into(areas.parents)


def _check_draws(release: Release, areas: Areas) -> None:
    budget, batch = release.design.budget, areas.batch
    queries, path = budget.levels[batch.depth], release.part("measurements", batch)
    respondents = release.facts(areas).invariants if budget.response else np.zeros((len(areas), 0), np.int64)
    MeasurementLayout(release.design, areas, release.format_version).check(
        path, variances(queries, respondents)
    )
    if budget.response and queries:
        answers = split_columns(release.measurements(batch), [query.margin.size for query in queries])
        if not all(
            q.noise.is_possible(each, respondents[:, 0]) for q, each in zip(queries, answers, strict=True)
        ):
            raise CheckError(f"{path}: the reports do not fit the numbers of respondents")
    release.medians(areas)


def _check_rules(release: Release, areas: Areas, counts: Counts) -> None:
    rules, depth = release.design.rules, areas.batch.depth

    def having(where: Where | None) -> Ints:
        return counts.areas[release.pipeline.cells.matches(where or {}, counts.cells)]

    broken: dict[str, SupportsInt | None] = {}
    for rule, each in rules.bounded:
        if each.is_structural_zero and not areas.batch.children:  # The sums then have none either.
            broken[f"a structural zero, {rule.name}"] = next(iter(having(each.where)), None)
    for rule, bounds in zip(rules.levels[depth], rules.values(release.facts(areas)), strict=True):
        broken[rule.name] = first_broken(counts, rule, bounds)
    conditional = (each for each in release.pipeline.constraints if each.if_any is not None)
    for named, each in zip(release.design.implications, conditional, strict=True):
        has, lacks = np.zeros(len(areas), bool), np.ones(len(areas), bool)
        has[having(each.if_any)], lacks[having(each.then_some)] = True, False
        broken[named.name] = next(iter(np.flatnonzero(has & lacks)), None)
    for name, area in broken.items():
        if area is not None:
            raise CheckError(f"{release.pipeline.levels[depth]} {areas.ids[int(area)]} breaks {name}")
