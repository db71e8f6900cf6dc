"""How a release holds and checks all that was drawn: counts, member counts and each kind of statistic."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, SupportsInt

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import CheckError
from topdown.geography.batches import Areas
from topdown.pipeline.budget import variances
from topdown.pipeline.design import Design
from topdown.pipeline.households import member_amounts, member_weights
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import could_report, variance_of
from topdown.pipeline.rules import first_broken, split_columns
from topdown.privacy.proposal import Budget, Draw, Query
from topdown.reading.fields import Where
from topdown.release.manifest import Manifest, public_pipeline
from topdown.release.measurements import MeasurementLayout, read_measurements
from topdown.release.parts import Encoding, Kind, Tables, difference, folder_name, read_counts, write_counts
from topdown.release.reader import Release


@dataclass(frozen=True)
class Stored:
    """A draw, and the tables that are published of it. By default, noise is added to each entry."""

    draw: Draw
    subject: ClassVar[str] = "count"
    """What the manifest calls one of its queries."""

    @property
    def fitted(self) -> Kind:
        """The kind of the parts that hold its tables."""
        return f"fitted_{self.draw}"

    def queries(self, design: Design, areas: Areas) -> tuple[Query, ...]:
        return design.budget.queries(self.draw, areas.batch.depth)

    def width(self, query: Query) -> int:
        """How many answers a query has in one area."""
        return query.margin.size

    def by_query(self, queries: Sequence[Query], answers: Ints) -> list[Ints]:
        return split_columns(answers, [self.width(query) for query in queries])

    def encoding(self, design: Design, areas: Areas, version: int) -> Encoding:
        """Of a batch's draw, in a format version."""
        layout = MeasurementLayout(design, areas, version, self.draw)
        return Encoding(layout.encode, layout.masks)

    def read_draw(self, path: Path, design: Design, areas: Areas) -> Ints:
        """A drawn part's answers, `(areas, entries)`, query after query."""
        return read_measurements(path, len(areas), narrow=True)

    def drawn(self, release: Release, areas: Areas) -> list[Ints]:
        """Each query's answers in a batch of a release."""
        if not (queries := self.queries(release.design, areas)):
            return []
        path = release.part(self.draw, areas.batch)
        return self.by_query(queries, self.read_draw(path, release.design, areas))

    def has_tables(self, design: Design, depth: int, version: int) -> bool:
        """The member counts have none: the counts are fitted to them, and checked against them."""
        return False

    def write(self, path: Path, store: Any, areas: Areas, counts: Counts) -> None:
        """Its tables of a batch's official areas, from the driver's store and their published `counts`."""
        raise NotImplementedError

    def read(self, path: Path, design: Design, areas: Areas) -> Tables:
        raise NotImplementedError

    def published(self, release: Release, areas: Areas) -> Tables:
        return self.read(release.part(self.fitted, areas.batch), release.design, areas)

    def check(self, release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
        """Raise a `CheckError` at a batch's first fault. `children` is what it returned for those below."""
        self.check_draw(release, areas)
        return {}

    def check_draw(self, release: Release, areas: Areas) -> None:
        """In the local model, the variances and the possible answers follow from the areas' respondents."""
        design, queries = release.design, self.queries(release.design, areas)
        if self.draw not in design.budget.draws(areas.batch.depth):
            return
        path, local = release.part(self.draw, areas.batch), design.budget.response
        totals = release.facts(areas).invariants if local else np.zeros((len(areas), 0), np.int64)
        layout = MeasurementLayout(design, areas, release.format_version, self.draw)
        layout.check(path, variances(queries, totals))
        for query, reports in zip(queries, self.drawn(release, areas), strict=True) if local else ():
            if not could_report(query.noise, reports, totals[:, 0]):
                raise CheckError(f"{path}: the reports do not fit the numbers of respondents")


class _Counts(Stored):
    subject = "query"
    fitted = "counts"

    def has_tables(self, design: Design, depth: int, version: int) -> bool:
        return True

    def write(self, path: Path, store: Any, areas: Areas, counts: Counts) -> None:
        write_counts(path, areas.official[0], store.design.pipeline.cells, counts)

    def read(self, path: Path, design: Design, areas: Areas) -> Tables:
        return {"counts": read_counts(path, areas.official[0], design.pipeline.cells)}

    def check(self, release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
        """The counts are the sums of the children's, and meet every rule."""
        level = release.pipeline.levels[areas.batch.depth]
        self.check_draw(release, areas)
        rows = release.counts(areas)
        counts = published = rows.summed()
        if (rows.counts <= 0).any() or len(published.counts) != len(rows.counts):
            raise CheckError(f"counts of {level}: a count is not positive, or a row is repeated")
        if children:
            counts = Counts.join([child["counts"] for child in children])
            ids, official = areas.official
            wrong = difference(counts.into(official), published)
            if len(wrong.areas):
                raise CheckError(f"{level} {ids[int(wrong.areas[0])]} is not the sum of its children")
        _check_rules(release, areas, counts)
        _check_members(release, areas, counts)
        return {"counts": counts.into(areas.parents)}


def _check_rules(release: Release, areas: Areas, counts: Counts) -> None:
    rules, depth = release.design.rules, areas.batch.depth

    def having(where: Where | None) -> Ints:
        return counts.areas[release.pipeline.cells.matches(where or {}, counts.cells)]

    broken: dict[str, SupportsInt | None] = {}
    for rule, each in rules.bounded:
        if each.is_structural_zero and not areas.batch.children:  # The sums then have none either.
            broken[f"a structural zero, {rule.name}"] = next(iter(having(each.where)), None)
    for rule, bounds in rules.verified(release.facts(areas)):
        broken[rule.name] = first_broken(counts, rule, bounds)
    conditional = (each for each in release.pipeline.constraints if each.if_any is not None)
    for named, each in zip(release.design.implications, conditional, strict=True):
        has, lacks = np.zeros(len(areas), bool), np.ones(len(areas), bool)
        has[having(each.if_any)] = True
        lacks[having(each.then_some)] = False
        broken[named.name] = next(iter(np.flatnonzero(has & lacks)), None)
    for name, area in broken.items():
        if area is not None:
            raise CheckError(f"{release.pipeline.levels[depth]} {areas.ids[int(area)]} breaks {name}")


def _check_members(release: Release, areas: Areas, counts: Counts) -> None:
    """An exact number of members is what the households imply, or more if one of them is top-coded."""
    members = Stored("members")
    if not (queries := members.queries(release.design, areas)):
        return
    names = [amount.name for amount in member_amounts(release.pipeline).values()]
    weights = member_weights(release.pipeline, counts.cells)
    for query, exact in zip(queries, np.hstack(members.drawn(release, areas)).T, strict=True):
        k = names.index(query.name)
        implied, top_coded = (
            np.bincount(counts.areas, own[:, k] * counts.counts, len(areas)) for own in weights
        )
        wrong = (implied > exact) | ((implied < exact) & (top_coded == 0))
        if query.is_invariant and wrong.any():
            raise CheckError(f"{areas.ids[int(wrong.argmax())]} breaks the invariant {query.name}")


def stored(pipeline: Pipeline) -> dict[Draw, Stored]:
    return {each.draw: each for each in (Stored("members"), _Counts("measurements"), *pipeline.kinds)}


def fitted_at(design: Design, depth: int, version: int) -> list[Stored]:
    return [each for each in stored(design.pipeline).values() if each.has_tables(design, depth, version)]


def declare(pipeline: Pipeline, budget: Budget) -> Manifest:
    """The manifest's entries that follow from the pipeline alone."""
    declared: Manifest = {"queries": []}
    for draw, each in stored(pipeline).items():
        for depth, level in enumerate(pipeline.levels):
            for query in budget.queries(draw, depth):
                entry: dict[str, Any] = {"level": level, each.subject: query.name}
                entry |= {"mechanism": query.noise.name, "parameter": str(query.noise.parameter)}
                if draw == "measurements":
                    entry["variance"] = variance_of(query.noise)
                if query.amount:
                    entry["centre"] = query.amount.centre
                declared.setdefault("queries" if draw == "measurements" else draw, []).append(entry)
    return declared | {"pipeline": public_pipeline(pipeline)}


def figures_of(manifest: Manifest) -> str:
    """A hash of all that a release took from its input, which re-processing leaves as it is."""
    endings = ("invariants", "measurements", folder_name("medians", manifest["format_version"]))
    files = sorted(manifest["files"].items())
    hashes = [digest for name, digest in files if name.partition("/")[0].endswith(endings)]
    return hashlib.sha256("".join(hashes).encode()).hexdigest()
