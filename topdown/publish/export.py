"""`topdown export`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from topdown.common.errors import UserError, unknown
from topdown.common.schedule import progress
from topdown.pipeline.model import PathName, PipelineSource
from topdown.pipeline.statistics import Sum
from topdown.pipeline.tables import Table
from topdown.publish.breakdown import Breakdown
from topdown.publish.caveats import UNRELIABLE_MEANS, Showing
from topdown.publish.exports.files import AREAS, DICTIONARY, METHODS, Destination, open_destination
from topdown.publish.exports.layout import Layout, default_tables
from topdown.publish.exports.medians import median_grids
from topdown.publish.exports.microdata import export_microdata
from topdown.publish.exports.tables import export_csv
from topdown.publish.exports.workbook import export_workbook
from topdown.publish.figures import Source
from topdown.publish.questions import Publication
from topdown.release.reader import Release
from topdown.release.summary import SEEDED
from topdown.us.pl94_export import export_pl94
from topdown.us.ppmf_export import export_ppmf

_RECORD_FILES = (".csv", ".txt", ".gz", ".parquet")
FORMATS = {"microdata": _RECORD_FILES, "ppmf": _RECORD_FILES, "pl94": (), "csv": (), "xlsx": (".xlsx",)}
"""Each format, and the endings of a path that names its one main file."""
_TABLES = ("csv", "xlsx")
_OTHER_FORMATS = {"housing": ("pl94",), "modelled": (*_TABLES, "microdata", "ppmf")}
"""For the options that do not go with tables alone."""
_ABOUT = "Each table has a row for every area and a column for every figure, zeros included."
_log = logging.getLogger("topdown")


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
    """Write a release as `microdata`, `ppmf`, `pl94`, `csv` or `xlsx`, with a dictionary and a methods note.

    `out` is a new or empty folder or, for `microdata`, `ppmf` and `xlsx`, a new file. It is returned.
    For `csv` and `xlsx`, `tables` is a YAML file, or its content, whose `tables` replace the release's own,
    with any new recodes, labels and overlays. Its tables may also name columns of your own list of `areas`.
    `replicates`, a folder made by `replicate`, adds margins of error for the `interval`, by default 0.9.
    A figure that nothing measured is empty, or marked if `modelled` ones are asked for. Records whose
    crossings were not all measured are refused unless `modelled`, and are then marked.
    For `pl94`, `housing` is a release of housing units that gives table H1.
    """
    options = {"tables": tables, "areas": areas, "interval": interval, "replicates": replicates}
    _check_options(format, options | {"modelled": modelled or None, "housing": housing})
    source, homes = Release.open(release), None if housing is None else Release.open(housing)
    showing = Showing.of(source, replicates, interval, modelled)
    private = source.private and (homes is None or homes.private)
    companions = () if format == "xlsx" else (AREAS, DICTIONARY, METHODS)
    with (
        open_destination(Path(out), FORMATS[format], companions, private) as destination,
        progress("Exporting"),
    ):
        if format == "microdata":
            export_microdata(source, destination, modelled)
        elif format == "ppmf":
            export_ppmf(source, destination, modelled)
        elif format == "pl94":
            export_pl94(source, homes, destination)
        else:
            _export_tables(Publication.of(source, tables, areas), showing, format, destination)
        files = sorted(destination.folder.iterdir())
    names = ", ".join(file.name for file in files[:8]) + f" and {len(files) - 8} more" * (len(files) > 8)
    _log.info("Wrote %s in %s", names, Path(out).absolute().parent if destination.name else out)
    if not private:
        _log.warning(SEEDED)
    return Path(out)


def _check_options(format: str, options: Mapping[str, object]) -> None:
    if format not in FORMATS:
        raise UserError(unknown("format", format, FORMATS))
    for option, given in options.items():
        formats = _OTHER_FORMATS.get(option, _TABLES)
        if given is not None and format not in formats:
            raise UserError(f"--{option} goes with --format {' or '.join(formats)}, not {format}")
    if options["interval"] is not None and options["replicates"] is None:
        raise UserError("--interval needs --replicates, the folder that `topdown replicate` makes")


def _export_tables(publication: Publication, showing: Showing, format: str, destination: Destination) -> None:
    release, pipeline = publication.release, publication.pipeline
    tables = publication.tables or default_tables(pipeline, release.design.dealt)
    asked: list[Table | Sum] = [*tables.values(), *(pipeline.sums or {}).values()]
    used = [Breakdown(pipeline.cells, each.by, each.where) for each in asked]
    used += [Breakdown(pipeline.cells, each.by or ()) for each in pipeline.medians or ()]
    with TemporaryDirectory(dir=destination.folder) as scratch:
        layout = Layout(publication, Source.of(release, showing.replicates, used, Path(scratch)), showing)
        make = layout.grid if publication.tables else layout.default_grid
        grids = [make(name, table) for name, table in tables.items()]
        grids += map(layout.sum_grid, pipeline.sums or ())
        grids += median_grids(layout)
        for grid in grids:
            for warning in grid.warnings:
                _log.warning("%s: %s", grid.name, warning)
        about = [_ABOUT, *showing.about_margins(), *[UNRELIABLE_MEANS] * bool(showing.replicates)]
        if format == "csv":
            export_csv(release, grids, about, destination)
        else:
            export_workbook(release, grids, about, destination.main("tables.xlsx"))
