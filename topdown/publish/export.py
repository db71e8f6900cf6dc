"""`topdown export`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from topdown.common.errors import UserError, unknown
from topdown.common.schedule import progress
from topdown.pipeline.fields import Section
from topdown.pipeline.load import PathName, PipelineSource, open_document
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Table
from topdown.publish.exports.areas import open_tables
from topdown.publish.exports.destination import AREAS, DICTIONARY, METHODS, Destination, open_destination
from topdown.publish.exports.grids import default_tables, make_grids
from topdown.publish.exports.medians import median_grids
from topdown.publish.exports.microdata import export_microdata
from topdown.publish.exports.tables import export_csv
from topdown.publish.exports.workbook import export_workbook
from topdown.release.reader import Release
from topdown.release.summary import SEEDED
from topdown.us.pl94_export import export_pl94
from topdown.us.ppmf_export import export_ppmf

_RECORD_FILES = (".csv", ".txt", ".gz", ".parquet")
FORMATS = {"microdata": _RECORD_FILES, "ppmf": _RECORD_FILES, "pl94": (), "csv": (), "xlsx": (".xlsx",)}
"""Each format, and the endings of a path that names its one main file."""
_log = logging.getLogger("topdown")


def export(
    release: PathName,
    out: PathName,
    *,
    format: str,
    tables: PipelineSource | None = None,
    housing: PathName | None = None,
) -> Path:
    """Write a release as `microdata`, `ppmf`, `pl94`, `csv` or `xlsx`, with a dictionary and a methods note.

    `out` is a new or empty folder or, for `microdata`, `ppmf` and `xlsx`, a new file. It is returned.
    For `csv` and `xlsx`, `tables` is a YAML file, or its content, whose `tables` section replaces the
    release's own. For `pl94`, `housing` is a release of housing units that gives table H1.
    """
    if format not in FORMATS:
        raise UserError(unknown("format", format, FORMATS))
    for option, given, formats in ("tables", tables, ("csv", "xlsx")), ("housing", housing, ("pl94",)):
        if given is not None and format not in formats:
            raise UserError(f"--{option} goes with --format {' or '.join(formats)}, not {format}")
    source, homes = Release.open(release), None if housing is None else Release.open(housing)
    private = source.private and (homes is None or homes.private)
    companions = () if format == "xlsx" else (AREAS, DICTIONARY, METHODS)
    with (
        open_destination(Path(out), FORMATS[format], companions, private) as destination,
        progress("Exporting"),
    ):
        if format == "microdata":
            export_microdata(source, destination)
        elif format == "ppmf":
            export_ppmf(source, destination)
        elif format == "pl94":
            export_pl94(source, homes, destination)
        else:
            _export_tables(source, _tables(source.pipeline, tables), format, destination)
        files = sorted(destination.folder.iterdir())
    names = ", ".join(file.name for file in files[:8]) + f" and {len(files) - 8} more" * (len(files) > 8)
    _log.info("Wrote %s in %s", names, Path(out).absolute().parent if destination.name else out)
    if not private:
        _log.warning(SEEDED)
    return Path(out)


def _export_tables(
    release: Release, tables: Mapping[str, Table], format: str, destination: Destination
) -> None:
    with open_tables(release, destination.folder) as sums:
        grids = make_grids(sums, tables) + median_grids(release, tables)
        if format == "csv":
            export_csv(release, grids, destination)
        else:
            export_workbook(release, grids, destination.main("tables.xlsx"))


def _tables(pipeline: Pipeline, given: PipelineSource | None) -> Mapping[str, Table]:
    if given is None:
        return pipeline.tables or default_tables(pipeline)

    class Tables(Section):
        tables: dict[str, Table] = Field(min_length=1)

        @model_validator(mode="after")
        def _fit_the_release(self) -> Self:
            pipeline.check_tables(self.tables)
            return self

    document = open_document(given)
    others = dict.fromkeys(Pipeline.model_fields.keys() - {"tables"})
    return document.changed(others).validate(Tables).tables
