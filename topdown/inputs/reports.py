"""Reports that respondents make on their own devices: writing one, and counting many.

A report is the text `r1-TERMS-HEX`. `r1` is the format's version. TERMS is a hash of the mechanism, its ε
and the attributes, so that a release cannot claim other terms than the respondents used. HEX is a cell's
number for randomised response, and a bit for each cell for RAPPOR.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.cells import CellReader
from topdown.inputs.grids import Locator
from topdown.pipeline.budget import allocate
from topdown.pipeline.model import Pipeline, PipelineSource, load_pipeline
from topdown.privacy.measure import respond
from topdown.privacy.mechanisms import Response
from topdown.reading.chunks import read_table
from topdown.reading.columns import Column
from topdown.reading.formats.text import matches
from topdown.reading.sources import Input, TableFile

_BITS = 1 << 22  # Unpacked at once, which bounds the memory.
Overrides = Mapping[str, Any] | None


@overload
def randomise(
    pipeline: PipelineSource, record: pd.DataFrame, *, overrides: Overrides = None
) -> list[str]: ...
@overload
def randomise(pipeline: PipelineSource, record: Mapping[str, Any], *, overrides: Overrides = None) -> str: ...
def randomise(
    pipeline: PipelineSource, record: Mapping[str, Any] | pd.DataFrame, *, overrides: Overrides = None
) -> str | list[str]:
    """One respondent's report, from a value for each attribute. A DataFrame gives a report for each row.

    The pipeline has `neighbours: local`, and none of its files is read. The report has exactly the law of
    `privacy.mechanism`, and its randomness comes from the operating system. Each call spends the budget
    again, so a respondent who must send a report twice should send the same one.
    """
    loaded = load_pipeline(pipeline, overrides)
    form = _Form.of(loaded)
    frame = record if isinstance(record, pd.DataFrame) else pd.DataFrame([dict(record)])
    reader = CellReader(loaded, {name: name for name in loaded.attributes})
    chunks = read_table(TableFile(path=frame), list(loaded.attributes), "record")
    cells = (cell for chunk in chunks for cell in reader.cells(chunk).tolist())
    reports = [form.write(named) for named in respond(allocate(loaded), cells)]
    return reports if isinstance(record, pd.DataFrame) else reports[0]


def read_reports(pipeline: Pipeline, source: Input, geography: Geography) -> Iterator[Counts]:
    """The input's reports in chunks, as the entries that are stored: the respondents, then each cell."""
    form = _Form.of(pipeline)
    locator = Locator(pipeline, geography)
    name = str(source.reports)
    for chunk in read_table(source, [*source.area_columns, name], "input"):
        areas = locator.positions(chunk)
        yield Counts(areas, np.zeros(len(areas), np.int64), np.ones(len(areas), np.int64))
        for rows, cells in form.read(chunk.column(name)):
            yield Counts(areas[rows], cells + 1, np.ones(len(rows), np.int64))


@dataclass(frozen=True)
class _Form:
    response: Response
    prefix: str

    @staticmethod
    def of(pipeline: Pipeline) -> "_Form":
        response = allocate(pipeline).response
        if response is None:
            raise UserError(f"privacy.neighbours: reports need local, not {pipeline.privacy.neighbours}")
        attributes = [(axis.name, axis.values) for axis in pipeline.cells.attributes]
        terms = json.dumps([response.name, str(response.parameter), attributes])
        return _Form(response, f"r1-{hashlib.sha256(terms.encode()).hexdigest()[:8]}-")

    @property
    def _width(self) -> int:
        """Bytes. All reports are equally long, so the size of a message tells nothing."""
        return math.ceil(self.response.cells / 8) if self.response.name == "rappor" else 4

    def write(self, named: Ints) -> str:
        if self.response.name != "rappor":
            return self.prefix + int(named[0]).to_bytes(self._width).hex()
        bits = np.zeros(self.response.cells, bool)
        bits[named] = True
        return self.prefix + np.packbits(bits).tobytes().hex()

    def read(self, column: Column) -> Iterator[tuple[Ints, Ints]]:
        """Rows of the column, and beside each a cell that it names."""
        packed, cells = self._bytes(column), self.response.cells
        beyond = f"names a cell beyond the schema's {cells:,}"
        if self.response.name != "rappor":
            named = packed.view(">u4").ravel().astype(np.int64)
            column.refuse(named >= cells, beyond)
            yield np.arange(len(column.codes)), named[column.codes]
            return
        spare_bits = (1 << (-cells % 8)) - 1  # They fill up the last byte.
        column.refuse((packed[:, -1] & spare_bits) != 0, beyond)
        step = _BITS // cells + 1
        for start in range(0, len(column.codes), step):
            rows, named = np.nonzero(np.unpackbits(packed[column.codes[start : start + step]], axis=1))
            yield start + rows, named

    def _bytes(self, column: Column) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """`(the column's values, width)`."""
        column.require()
        texts = pc.utf8_lower(column.values)
        column.refuse(~matches(texts, "^r1-[0-9a-f]{8}-[0-9a-f]+$"), "is not a report of topdown.randomise")
        column.refuse(
            ~matches(texts, f"^{self.prefix}"),
            "was made with another mechanism, epsilon, records_per_person or attributes than this pipeline's",
        )
        digits = pc.utf8_slice_codeunits(texts, len(self.prefix))
        column.refuse(pc.not_equal(pc.utf8_length(digits), 2 * self._width), "is cut short or too long")
        return np.frombuffer(bytes.fromhex("".join(digits.to_pylist())), np.uint8).reshape(-1, self._width)
