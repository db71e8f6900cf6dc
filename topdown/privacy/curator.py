"""The trusted curator: it holds the true tables, and draws only what it has checked and charged for.

store_input   the input is sorted into the confidential folder, encrypted with this process's key
Curator.open  the proposal is checked
tally         each batch is added into its parents, and gives up its invariants
populated     an invariant of another kind: which areas have a record
charge        the ledger is charged. Only this makes a `Measurer`
commit        a batch's noise is drawn, once
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import UserError
from topdown.common.runs import Key, Runs, RunWriter, own_key
from topdown.privacy import ledger
from topdown.privacy.measure import InputRows, Mask, answer, measure, populated, streams
from topdown.privacy.mechanisms import Refused, Response
from topdown.privacy.proposal import Budget, Draw, Partition, Query, check_areas, check_budget, parent_batches
from topdown.privacy.store import Run, commit_once

_COUNTS, _REPORTS = "counts", "reports"
_LARGEST_SUM = 2**61  # Noise as large again would still fit in 64 bits.


def store_input(folder: Path, budget: Budget, chunks: Iterable[InputRows], randomised: bool = False) -> None:
    """Sort the input into a new confidential folder.

    In input that respondents have `randomised` already, cell 0 counts them and the rest count reports.
    """
    amounts = budget.amounts
    folder.mkdir(mode=0o700)
    tables = [_COUNTS, _REPORTS] if randomised else [_COUNTS]
    writers = {}
    for table in (*tables, *amounts.values()):
        (folder / table).mkdir(mode=0o700)
        writers[table] = RunWriter(folder / table, own_key())
    records = 0
    for rows in chunks:
        records += int(rows.counts.counts.sum())
        pieces = {_COUNTS: rows.counts}
        for amount, table in amounts.items():
            if records * amount.reach > _LARGEST_SUM:
                raise UserError(f"sums.{amount.name}: the sum could overflow; give it a larger unit")
            pieces[table] = rows.weighted(amount)
        if randomised:
            areas, cells, counts = rows.counts
            pieces[_COUNTS] = Counts(areas, cells, np.where(cells == 0, counts, 0))
            pieces[_REPORTS] = Counts(areas, (cells - 1).clip(0), np.where(cells > 0, counts, 0))
        for table, piece in pieces.items():
            writers[table].add(piece)
    for writer in writers.values():
        writer.flush()


@dataclass(frozen=True)
class Curator:
    """It is sent to the workers that measure, and to no others. A batch is a `depth` and a `number`."""

    folder: Path
    budget: Budget = field(repr=False)
    batches: tuple[tuple[range, ...], ...] = field(repr=False)
    above: tuple[tuple[int, ...], ...] = field(repr=False)
    """For each batch below the top level, the number of the batch that holds its parents."""
    key: Key = field(default_factory=own_key, repr=False)

    @staticmethod
    def open(folder: Path, budget: Budget, levels: Sequence[Partition]) -> "Curator":
        """Take charge of the input that this process stored, or raise `Refused`."""
        check_budget(budget)
        check_areas(levels)
        if len(levels) != len(budget.levels):
            raise Refused("the budget and the areas have different levels")
        for depth, level in enumerate(levels):
            np.save(folder / f"parents-{depth}.npy", level.parents)
        above = (tuple(parent_batches(*pair)[:, 0].tolist()) for pair in pairwise(levels))
        return Curator(folder, budget, tuple(tuple(level.batches) for level in levels), ((), *above))

    @property
    def randomised(self) -> bool:
        return (self.folder / _REPORTS).exists()

    def tally(self, depth: int, number: int) -> list[Ints]:
        """Add a batch into its parents, after its children. Returns its invariants' answers."""
        areas = self.batches[depth][number]
        if depth:
            parents = np.load(self.folder / f"parents-{depth}.npy", "r")[areas.start : areas.stop]
            for table in _COUNTS, *self.budget.amounts.values():
                writer = RunWriter(self._place(table, depth - 1, self.above[depth][number]), self.key, number)
                writer.folder.mkdir(mode=0o700, exist_ok=True)
                for piece in self._table(table, depth, number):
                    writer.add(piece._replace(areas=np.array(parents, np.int64)[piece.areas]))
                writer.flush()
        margins = list(self.budget.invariants.values())[depth].values()
        return [answer(self._table(_COUNTS, depth, number), len(areas), margin) for margin in margins]

    def populated(self, name: str, areas: Ints) -> Bools:
        """The invariant `populated`. Smallest area `i` lies in `areas[i]` of the geography `name`."""
        if name not in self.budget.populated:
            raise Refused(f"the budget does not declare which areas of {name} are populated")
        return populated(Runs(self.folder / _COUNTS, self.key, range(len(areas))), areas)

    def smallest_counts(self, number: int) -> Counts:
        """True counts, unsorted, to check the input against its constraints before anything is spent."""
        return Counts.join(list(self._table(_COUNTS, len(self.batches) - 1, number)))

    def charge(
        self, terms: ledger.Terms | None, run: Run, seed: int | None, parts: Sequence[ledger.Part] = ()
    ) -> "Measurer":
        """Charge the ledger, if there is one, once for this run. A `seed` voids the guarantee.

        Products that are drawn together share one charge, and each is among its `parts`.
        """
        parts = parts or [ledger.Part(self.budget, run)]
        if not any(each.run == run and each.budget is self.budget for each in parts):
            raise Refused("the charge leaves out this run or its budget")
        starts = [[batch.start for batch in level] for level in self.batches]
        run.pin({"batches": starts, "shares": self.budget.shares})
        if terms:
            ledger.charge(terms, ledger.Charge.of_all(parts))
        return Measurer(self, run, seed)

    def _table(self, table: str, depth: int, number: int) -> Iterable[Counts]:
        runs = Runs(self._place(table, depth, number), self.key, self.batches[depth][number])
        if not runs.folder.is_dir():
            raise Refused("a batch must be added up after its children, and before it is measured")
        first = list(islice(runs, 2))
        return first if len(first) == 1 else runs  # A small table is read once for all its queries.

    def _place(self, table: str, depth: int, number: int) -> Path:
        return self.folder / (table if depth == len(self.batches) - 1 else f"{table}-{depth}-{number}")


@dataclass(frozen=True)
class Measurer:
    curator: Curator
    run: Run
    seed: int | None = field(repr=False)

    def commit(
        self,
        draw: Draw,
        depth: int,
        number: int,
        part: Path,
        encode: Callable[[list[Ints]], bytes],
        masks: Sequence[Mask | None] | None = None,
        groups: Ints | None = None,
    ) -> str:
        """Make sure that `part` holds this batch's one draw, and return its hash.

        `encode` gets each query's noisy answers. With `groups`, area `i` counts towards row `groups[i]`.
        """
        if min(depth, number) < 0:
            raise Refused("counted from the end, a batch would have a second receipt")
        receipt = self.run.receipt(draw, depth, number)
        return commit_once(part, receipt, lambda: encode(self._draw(draw, depth, number, masks, groups)))

    def _draw(
        self, draw: Draw, depth: int, number: int, masks: Sequence[Mask | None] | None, groups: Ints | None
    ) -> list[Ints]:
        curator = self.curator
        areas, queries = curator.batches[depth][number], curator.budget.queries(draw, depth)
        rows = len(areas)
        tables = {name: curator._table(name, depth, number) for name in set(map(self._source, queries))}
        if groups is not None:
            tables = {name: _Grouped(table, groups) for name, table in tables.items()}
            rows = int(groups.max()) + 1
        randomness = streams(self.seed, draw, depth, areas.start, queries)
        answers = []
        for query, stream, mask in zip(queries, randomness, masks or [None] * len(queries), strict=True):
            if (source := self._source(query)) == _REPORTS:  # The respondents drew this noise themselves.
                answers.append(answer(tables[source], rows, query.margin))
            else:
                answers.append(measure(tables[source], rows, query, stream, mask))
        return answers

    def _source(self, query: Query) -> str:
        if query.amount:
            return self.curator.budget.amounts[query.amount]
        return _REPORTS if isinstance(query.noise, Response) and self.curator.randomised else _COUNTS


@dataclass(frozen=True)
class _Grouped:
    table: Iterable[Counts]
    groups: Ints

    def __iter__(self) -> Iterator[Counts]:
        return (piece._replace(areas=self.groups[piece.areas]) for piece in self.table)
