"""Two kinds of statistic that the product does not have. Each needs only its line in `KINDS`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from topdown.common.arrays import Counts
from topdown.common.errors import CheckError
from topdown.pipeline.statistics import Statistic, Sum
from topdown.pipeline.tables import Table
from topdown.publish.replicates.margins import Replicated
from topdown.publish.statistics import FigureColumn, StatisticFigures
from topdown.statistics import StatisticKind
from topdown.statistics.sums import Sums


class Square(Sum):
    def amounts(self, numbers):
        return numbers**2


class Squares(Sums):
    """A sum of squares needs nothing that a sum lacks."""

    section = dict[str, Square]


class Peak(Statistic):
    output_columns = ()
    attribute: str

    @property
    def axes(self):
        return [self.attribute]


class Peaks(StatisticKind):
    """The number of records that have an attribute's commonest value. It shares no step with the sums."""

    section = dict[str, Peak]
    subject = "peak"

    def has_tables(self, design, depth, version):
        return bool(design.budget.queries(self.draw, depth))

    def write(self, path, store, areas, counts):
        queries = self.queries(store.design, areas)
        drawn = self.by_query(queries, store.answers(self.draw, areas.batch))
        peaks = {query.name: own.max(axis=1) for query, own in zip(queries, drawn, strict=True)}
        pq.write_table(pa.table({"area": areas.ids, **peaks}), path)

    def read(self, path, design, areas):
        table, rows = pq.read_table(path), np.arange(len(areas))
        return {name: Counts(rows, 0 * rows, table[name].to_numpy()) for name in table.column_names[1:]}

    def check(self, release, areas, children):
        self.check_draw(release, areas)
        for query, drawn in zip(self.queries(release.design, areas), self.drawn(release, areas), strict=True):
            if (self.published(release, areas)[query.name].counts != drawn.max(axis=1)).any():
                raise CheckError(f"a peak of {query.name} does not follow from its draw")
        return {}

    def exported(self, publication, counts):
        for name, each in self.declared(publication.pipeline):
            table = Table(title=f"Peak of {each.attribute}")
            yield name, table, {level: PeakFigures(counts(table, level), name) for level in each.levels}

    def methods(self, pipeline):
        yield "A peak is the largest of some noisy counts."


class PeakFigures(StatisticFigures):
    kinds = ("peak",)
    fitted = False

    def columns(self, headings, among):
        return [FigureColumn(("peak",), "The count of the commonest value")]

    def figures(self, block):
        release = self.source.release
        batches = release.batched.batches[release.pipeline.levels.index(self.counts.tables.groups.geography)]
        parts = [Peaks("peaks").published(release, release.batched.areas(batch)) for batch in batches]
        peaks = np.concatenate([each[self.amount].counts for each in parts])
        return {"peak": Replicated(peaks[None, block.rows, None], block.counts.determined)}
