"""A release as a microdata file (PPMF) in the 2020 layout."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.errors import UserError
from topdown.publish.exports.files import Destination
from topdown.publish.exports.microdata import RecordFile, records, spelled, write_areas
from topdown.publish.exports.notes import DictionaryEntry, write_notes
from topdown.release.reader import Release
from topdown.us.census import (
    ATTRIBUTES,
    LABELS,
    PPMF_ATTRIBUTES,
    PPMF_FILE,
    PREFIXES,
    SHAPE,
    bureau_margin,
    geoids,
    needed,
)

_AREA = {  # The digits of a block's id that each column holds.
    "TABBLKST": ("State", 0, 2),
    "TABBLKCOU": ("County", 2, 5),
    "TABTRACTCE": ("Tract", 5, 11),
    "TABBLKGRPCE": ("Block group", 11, 12),
    "TABBLK": ("Block", 11, 15),
}
_RECORD_TYPES = {"3": "In a housing unit", "5": "In group quarters"}


def export_ppmf(release: Release, destination: Destination, modelled: bool) -> None:
    margin = bureau_margin(release.pipeline.cells, list(ATTRIBUTES))
    if margin is None:
        raise UserError(
            f"{release.folder}: a PPMF needs {needed(list(ATTRIBUTES))}, as attributes or recodes. "
            "Use --format microdata for any other schema"
        )
    geoids(release, [PREFIXES["block"]])
    positions = np.unravel_index(np.arange(margin.size), SHAPE)
    columns = {"RTYPE": (np.sign(positions[0]), _RECORD_TYPES)}
    for (name, values), own in zip(ATTRIBUTES.items(), positions, strict=True):
        codes = [str(value).zfill(len(str(values[-1]))) for value in values]
        columns[PPMF_ATTRIBUTES[name]] = own, dict(zip(codes, LABELS[name], strict=True))

    def tables() -> Iterator[pa.Table]:
        for ids, areas, cells in records(release):
            parts = {
                name: spelled(pc.utf8_slice_codeunits(ids, *part[1:]), areas) for name, part in _AREA.items()
            }
            entries = margin.entries(cells)
            values = {
                name: spelled(pa.array(list(codes)), own[entries]) for name, (own, codes) in columns.items()
            }
            yield pa.table(parts | values)

    path = destination.main(PPMF_FILE)
    file = RecordFile.of(release, path, [axis.name for axis in margin.axes], modelled)
    file.write(tables(), quoted=False)
    entries = [
        DictionaryEntry(path.name, name, f"{area} code, as text") for name, (area, _, _) in _AREA.items()
    ]
    for name, (_, labels) in columns.items():
        entries += [DictionaryEntry(path.name, name, label, code) for code, label in labels.items()]
    write_notes(
        destination,
        [release],
        file.about,
        entries + file.entries + write_areas(release, destination, "geoid"),
    )
