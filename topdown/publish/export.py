"""`topdown export`: the list of formats, and the tables that they are given."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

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
from topdown.publish.table import PublishedTable, Showing
from topdown.release.products import open_products
from topdown.release.reader import Release
from topdown.release.summary import SEEDED
from topdown.us.pl94_export import export_pl94
from topdown.us.ppmf import export_ppmf

_DEFAULT_CELLS = 64
"""A larger query makes too wide a table to publish unasked, if it is there only to inform the others."""
_FILES_NAMED = 8
_log = logging.getLogger("topdown")


class ExportFormat(NamedTuple):
    write: Callable[..., None]
    """With the option `tables`, it is given all products' releases, their tables and the destination.
    Otherwise it is given each product's release, and by name the `destination` and its options."""
    options: tuple[str, ...]
    """Those of `export` that go with it."""
    endings: tuple[str, ...] = ()
    """Of a path that names its one main file. With none, it always goes in a folder."""
    companions: tuple[str, ...] = (AREAS, DICTIONARY, METHODS)
    """The files that may stand beside such a main file."""


_OF_TABLES = ("tables", "areas", "interval", "replicates", "modelled")
_RECORD_FILES = (".csv", ".txt", ".gz", ".parquet")
FORMATS = {
    "microdata": ExportFormat(export_microdata, ("modelled",), _RECORD_FILES),
    "ppmf": ExportFormat(export_ppmf, ("modelled",), _RECORD_FILES),
    "pl94": ExportFormat(export_pl94, ("housing",)),
    "csv": ExportFormat(export_csv, _OF_TABLES),
    "xlsx": ExportFormat(export_xlsx, _OF_TABLES, (".xlsx",), ()),
    "sdmx": ExportFormat(export_sdmx, _OF_TABLES),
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
    given = {"tables": tables, "areas": areas, "interval": interval, "replicates": replicates}
    chosen = _format(format, given | {"modelled": modelled or None, "housing": housing})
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
            if "tables" in chosen.options:
                asked = {name: Publication.of(source, tables, areas) for name, source in sources.items()}
                found = {name: _tables(each, showings[name], Path(scratch)) for name, each in asked.items()}
                chosen.write(list(sources.values()), _told_apart(found), destination)
            else:
                options = {"housing": homes} if "housing" in chosen.options else {"modelled": modelled}
                _write_each(partial(chosen.write, **options), list(sources.values()), destination)
        files = sorted(file.name for file in destination.folder.iterdir())
    names = ", ".join(files[:_FILES_NAMED])
    if len(files) > _FILES_NAMED:
        names += f" and {len(files) - _FILES_NAMED} more"
    _log.info("Wrote %s in %s", names, Path(out).absolute().parent if destination.name else out)
    if not private:
        _log.warning(SEEDED)
    return Path(out)


def _format(name: str, options: Mapping[str, object]) -> ExportFormat:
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


def _write_each(write: Callable[..., None], releases: Sequence[Release], destination: Destination) -> None:
    """Each of several products has a folder of its own."""
    if len(releases) == 1:
        write(releases[0], destination=destination)
        return
    if destination.name:
        raise UserError(f"one file holds one product. Export {releases[0].folder}, or give a folder as --out")
    for release in releases:
        (folder := destination.folder / release.folder.name).mkdir()
        with about(folder.name):
            write(release, destination=Destination(folder))


def _told_apart(products: Mapping[str, list[PublishedTable]]) -> list[PublishedTable]:
    """The tables of all products go in one place, where their titles, and any repeated name, say whose."""
    if len(products) == 1:
        return next(iter(products.values()))
    uses = Counter(table.name for own in products.values() for table in own)
    tables = []
    for product, own in products.items():
        for table in own:
            title = table.declared.title or f"{spoken(product).capitalize()}: {table.title}"
            name = f"{product} {table.name}" if uses[table.name] > 1 else table.name
            tables.append(replace(table, name=name, declared=table.declared.replacing(title=title)))
    return tables


def _tables(publication: Publication, showing: Showing, scratch: Path) -> list[PublishedTable]:
    """The tables of counts, then of each statistic. Their warnings are logged."""
    pipeline = publication.pipeline
    counted = publication.tables or _default_tables(publication.release)
    used = [Breakdown(pipeline.cells, each.by, each.where) for each in counted.values()]
    used += [Breakdown(pipeline.cells, each.by, each.counted) for each in pipeline.statistics]
    source = Source(publication.release, showing.replicates, used, scratch)
    added_up: dict[str, GroupTables] = {}

    def counts(table: Table, geography: str) -> Figures:
        """Each geography is added up once, for all the tables."""
        if geography not in added_up:
            added_up[geography] = GroupTables(source, publication.groups(geography), added_up.values())
        whole = Breakdown(pipeline.cells, table.by, table.where)
        return Figures(added_up[geography], whole.margins(leading=True) if table.totals else [whole])

    tables = []
    for name, table in counted.items():
        geographies = table.geographies or publication.geographies
        parts = {own: CountFigures(counts(table, own)) for own in geographies}
        if not publication.tables and not showing.modelled:
            # A table that nobody asked for has only the geographies that determine it, if any do.
            parts = {own: part for own, part in parts.items() if not part.reason} or parts
        tables.append(PublishedTable(name, table, pipeline, showing, parts))
    for kind in pipeline.kinds:
        for name, table, figures in kind.exported(publication, counts):
            tables.append(PublishedTable(name, table, pipeline, showing, figures))
    for each in tables:
        for warning in each.warnings:
            _log.warning("%s: %s", each.name, warning)
    return tables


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
