"""`topdown export`: the list of formats, and the tables that they are given."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import pandas as pd

from topdown.common import limits
from topdown.common.errors import UserError, unknown
from topdown.common.schedule import progress
from topdown.pipeline.constraints import PAST_CAP
from topdown.pipeline.households import attribute_columns, narrowed
from topdown.pipeline.model import PathName, PipelineSource
from topdown.pipeline.products import about
from topdown.pipeline.tables import Table
from topdown.publish.breakdown import Breakdown
from topdown.publish.exports.files import AREAS, DICTIONARY, METHODS, Destination, distinct, open_destination
from topdown.publish.exports.microdata import export_microdata
from topdown.publish.exports.notes import spoken
from topdown.publish.exports.sdmx import export_sdmx
from topdown.publish.exports.wide import export_csv
from topdown.publish.exports.workbook import export_xlsx
from topdown.publish.figures import Figures, GroupTables, Source
from topdown.publish.questions import Publication
from topdown.publish.statistics import CountFigures
from topdown.publish.table import PublishedTable, Showing, TablePart
from topdown.release.products import open_products
from topdown.release.reader import Release
from topdown.release.summary import SEEDED
from topdown.us.pl94_export import export_pl94
from topdown.us.ppmf import export_ppmf

_DEFAULT_CELLS = 64
"""A larger query makes too wide a table to publish unasked, if it is there only to inform the others."""
_FILES_NAMED = 8
_log = logging.getLogger("topdown")


@dataclass(frozen=True, eq=False)
class ExportJob:
    """What a format may write, and where. Scratch files go in `scratch`."""

    publication: Publication
    housing: Release | None
    showing: Showing
    destination: Destination
    scratch: Path
    _added_up: dict[str, GroupTables] = field(default_factory=dict)
    """Each geography is added up once, for all the tables."""

    @property
    def release(self) -> Release:
        return self.publication.release

    def tables(self) -> list[PublishedTable]:
        """The tables of counts, then of each statistic. Their warnings are logged."""
        tables = [*self._of_counts(), *self._of_statistics()]
        for table in tables:
            for warning in table.warnings:
                _log.warning("%s: %s", table.name, warning)
        return tables

    @cached_property
    def _counted(self) -> Mapping[str, Table]:
        return self.publication.tables or _default_tables(self.release)

    @cached_property
    def _source(self) -> Source:
        pipeline = self.publication.pipeline
        used = [Breakdown(pipeline.cells, each.by, each.where) for each in self._counted.values()]
        used += [Breakdown(pipeline.cells, each.by, each.counted) for each in pipeline.statistics]
        return Source.of(self.release, self.showing.replicates, used, self.scratch)

    def _of_counts(self) -> Iterator[PublishedTable]:
        """A table that nobody asked for has only the geographies that determine it, if any do."""
        for name, table in self._counted.items():
            parts = [
                TablePart(geography, [CountFigures(self._counts(table, geography))], self.showing)
                for geography in table.geographies or self.publication.geographies
            ]
            if not self.publication.tables and not self.showing.modelled:
                parts = [part for part in parts if not part.reason] or parts
            yield PublishedTable(name, table, self.publication.pipeline, parts)

    def _of_statistics(self) -> Iterator[PublishedTable]:
        pipeline = self.publication.pipeline
        for kind in pipeline.kinds:
            for name, table, figures in kind.exported(self.publication, self._counts):
                parts = [TablePart(geography, [each], self.showing) for geography, each in figures.items()]
                yield PublishedTable(name, table, pipeline, parts, parts[0].statistics[0].amount)

    def _counts(self, table: Table, geography: str) -> Figures:
        if geography not in self._added_up:
            groups = self.publication.groups(geography)
            self._added_up[geography] = GroupTables(self._source, groups, self._added_up.values())
        whole = Breakdown(self.publication.pipeline.cells, table.by, table.where)
        return Figures(self._added_up[geography], whole.margins(leading=True) if table.totals else [whole])


@dataclass(frozen=True)
class ExportFormat:
    write: Callable[[Sequence[ExportJob]], None]
    """It is given a job for each product."""
    options: tuple[str, ...]
    """Those of `export` that go with it."""
    endings: tuple[str, ...] = ()
    """Of a path that names its one main file. With none, it always goes in a folder."""
    companions: tuple[str, ...] = (AREAS, DICTIONARY, METHODS)
    """The files that may stand beside such a main file."""


def _together(
    write: Callable[[Sequence[Release], Sequence[PublishedTable], Destination], None],
) -> Callable[[Sequence[ExportJob]], None]:
    """The tables of all products go in one place, where their titles, and any repeated name, say whose."""

    def write_all(jobs: Sequence[ExportJob]) -> None:
        found = [(job.release.folder.name, table) for job in jobs for table in job.tables()]
        uses = Counter(table.name for _, table in found)
        tables = []
        for product, table in found:
            if len(jobs) > 1:
                title = table.declared.title or f"{spoken(product).capitalize()}: {table.title}"
                name = f"{product} {table.name}" if uses[table.name] > 1 else table.name
                tables.append(
                    replace(table, name=name, declared=table.declared.model_copy(update={"title": title}))
                )
            else:
                tables.append(table)
        write([job.release for job in jobs], tables, jobs[0].destination)

    return write_all


def _apart(write: Callable[[ExportJob], None]) -> Callable[[Sequence[ExportJob]], None]:
    """Each of several products has a folder of its own."""

    def write_each(jobs: Sequence[ExportJob]) -> None:
        if len(jobs) == 1:
            return write(jobs[0])
        for job in jobs:
            if job.destination.name:
                raise UserError(
                    f"one file holds one product. Export {job.release.folder}, or give a folder as --out"
                )
            (folder := job.destination.folder / job.release.folder.name).mkdir()
            with about(folder.name):
                write(replace(job, destination=Destination(folder)))

    return write_each


_OF_TABLES = ("tables", "areas", "interval", "replicates", "modelled")
_RECORD_FILES = (".csv", ".txt", ".gz", ".parquet")
FORMATS = {
    "microdata": ExportFormat(
        _apart(lambda job: export_microdata(job.release, job.destination, job.showing.modelled)),
        ("modelled",),
        _RECORD_FILES,
    ),
    "ppmf": ExportFormat(
        _apart(lambda job: export_ppmf(job.release, job.destination, job.showing.modelled)),
        ("modelled",),
        _RECORD_FILES,
    ),
    "pl94": ExportFormat(
        _apart(lambda job: export_pl94(job.release, job.housing, job.destination)), ("housing",)
    ),
    "csv": ExportFormat(_together(export_csv), _OF_TABLES),
    "xlsx": ExportFormat(_together(export_xlsx), _OF_TABLES, (".xlsx",), ()),
    "sdmx": ExportFormat(_together(export_sdmx), _OF_TABLES),
}


def export(
    release: PathName,
    out: PathName,
    *,
    format: str,
    tables: PipelineSource | None = None,
    areas: PathName | pd.DataFrame | None = None,
    interval: float | None = None,
    replicates: PathName | None = None,
    modelled: bool = False,
    housing: PathName | None = None,
) -> Path:
    """Write a release as `microdata`, `ppmf`, `pl94`, `csv`, `xlsx` or `sdmx`, with a methods note.

    `out` is a new or empty folder or, for `microdata`, `ppmf` and `xlsx`, a new file. It is returned.
    For the last three, `tables` is a YAML file, or its content, whose `tables` replace the release's own,
    with any new recodes, labels and overlays. Its tables may also name columns of your own list of `areas`.
    `replicates`, a folder made by `replicate`, adds margins of error for the `interval`, by default 0.9.
    A figure that nothing measured is empty, or marked if `modelled` ones are asked for. Records whose
    crossings were not all measured are refused unless `modelled`, and are then marked.
    For `pl94`, `housing` is a release of housing units that gives table H1.
    The tables of several products go together, with one methods note.
    """
    chosen = _format(
        format,
        tables=tables,
        areas=areas,
        interval=interval,
        replicates=replicates,
        modelled=modelled or None,
        housing=housing,
    )
    sources = open_products(release)
    if len(sources) > 1 and tables is not None:
        raise UserError(f"--tables are those of one product: export its own release in {release}")
    homes = None if housing is None else Release.open(housing)
    showings = {
        name: Showing.of(source, None if replicates is None else Path(replicates, name), interval, modelled)
        for name, source in sources.items()
    }
    private = all(each.private for each in (*sources.values(), homes) if each)
    with open_destination(Path(out), chosen.endings, chosen.companions, private) as destination:
        with progress("Exporting"), TemporaryDirectory(dir=destination.folder) as scratch:
            jobs = [
                ExportJob(
                    Publication.of(source, tables, areas),
                    homes,
                    showings[name],
                    destination,
                    Path(mkdtemp(dir=scratch)),
                )
                for name, source in sources.items()
            ]
            chosen.write(jobs)
        files = sorted(file.name for file in destination.folder.iterdir())
    names = ", ".join(files[:_FILES_NAMED])
    if len(files) > _FILES_NAMED:
        names += f" and {len(files) - _FILES_NAMED} more"
    _log.info("Wrote %s in %s", names, Path(out).absolute().parent if destination.name else out)
    if not private:
        _log.warning(SEEDED)
    return Path(out)


def _format(name: str, **options: object) -> ExportFormat:
    """The format of this name, if the options that are not None go with it."""
    if name not in FORMATS:
        raise UserError(unknown("format", name, FORMATS))
    for option, given in options.items():
        takers = [each for each in FORMATS if option in FORMATS[each].options]
        if given is not None and name not in takers:
            raise UserError(f"--{option} goes with --format {' or '.join(takers)}, not {name}")
    if options["interval"] is not None and options["replicates"] is None:
        raise UserError("--interval needs --replicates, the folder that `topdown replicate` makes")
    return FORMATS[name]


def _default_tables(release: Release) -> dict[str, Table]:
    """A table for each attribute, and for each other query that is narrow enough to read.

    Where records are dealt, no query covers the others, and each is a table in its own right.
    """
    pipeline = release.pipeline
    margins: dict[tuple[str, ...], str] = {(name,): name for name in attribute_columns(pipeline)}
    for name, axes in pipeline.queries.items():
        if axes and (release.design.dealt or pipeline.cells.margin(axes).size <= _DEFAULT_CELLS):
            margins.setdefault(tuple(axis for axis in axes if axis != PAST_CAP), name)
    tables = {}
    for by, name in zip(margins, distinct(margins.values()), strict=True):
        if sum(each.size for each in Breakdown(pipeline.cells, by).margins(leading=True)) <= limits.COLUMNS:
            tables[name] = Table(by=by)
        else:
            _log.warning("%s has too many values for a table, and is left out.", name)
    return narrowed(pipeline, tables) or {"total": Table()}
