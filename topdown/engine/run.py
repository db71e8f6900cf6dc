"""`topdown run` and `topdown check`, which take a file's products through each stage together.

All are read and may be refused. Then comes one charge, and all are drawn. Only then are their tables made,
in order, each tied to those before it. A plain pipeline is the case of one product.
"""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from topdown.common.errors import UserError
from topdown.common.schedule import worker_count
from topdown.engine import resuming
from topdown.engine.attempt import Attempt, PreparedRun
from topdown.engine.cluster import open_scheduler, processes_for
from topdown.engine.costs import Costs, check_disk, check_memory, estimate_costs, spare_addresses
from topdown.engine.counting import Counted
from topdown.engine.history import History
from topdown.engine.origins import FromInput, FromRelease, Origin
from topdown.engine.workspace import Workspace, open_workspace
from topdown.inputs.layout import is_open, read_and_choose
from topdown.pipeline.budget import guarantee_of
from topdown.pipeline.design import Design
from topdown.pipeline.model import PathName, PipelineSource
from topdown.pipeline.products import PLAIN, Products, about, load_products
from topdown.privacy.store import Run
from topdown.release.checks import CHECKS
from topdown.release.products import ByProduct, by_product, check_together, read_shares, write_shares
from topdown.release.reader import Release
from topdown.release.spending import Bill
from topdown.release.summary import SEEDED, Summary, summarise, summarise_all

_REMEDY = (
    "To make other tables from that draw, at no cost, give --measurements {out}, or finish that run if it "
    "was interrupted. "
)
_NO_INPUT = "input.path: this key is required, unless another release's measurements are used"
_log = logging.getLogger("topdown")


def run(
    pipeline: PipelineSource,
    out: PathName,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    seed: int | None = None,
    measurements: PathName | None = None,
    draw_again: bool = False,
) -> Summary:
    """Make a verified release in the folder `out`, or finish an interrupted one.

    `pipeline` is a file or its content, and `overrides` sets dotted keys of it. `input` and `geography`
    take the place of those sections' files. `scheduler` is the address of a Dask cluster; otherwise
    `workers` local processes do the work. A `seed` makes the release repeatable and **not private**.
    `measurements` names a release whose measurements are post-processed again, at no cost in budget.
    A second draw by a pipeline on the same confidential input needs a ledger, or `draw_again`.
    An interrupted run that has measured everything may be finished with other `postprocess` settings and
    `if_any` rules, and without its input. Of several `products`, each has its release in `out`/NAME.
    """
    products = load_products(pipeline, Path(out).resolve(), overrides, input, geography)
    worker_count(workers)
    with open_run(products, seed, measurements, draw_again) as whole:
        releases = whole.complete(workers, scheduler)
    for name, release in releases.items():
        release.folder = Path(out, name)
    summary = summarise_all(
        Path(out), releases, {name: summarise(each, CHECKS) for name, each in releases.items()}
    )
    if not summary.private:
        _log.warning(SEEDED)
    return summary


def check(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
    workers: int | None = None,
    seed: int | None = None,
    draw_again: bool = False,
) -> Counted | ByProduct[Counted]:
    """Make every refusal that `run` would make with these arguments, and return what the input counts.

    It is a run in a temporary folder, which stops before the charge. So it draws, charges and leaves nothing.
    """
    with TemporaryDirectory(prefix="topdown-check-") as temporary:
        products = load_products(pipeline, Path(temporary).resolve() / "release", overrides, input, geography)
        with open_run(products, seed, None, draw_again) as whole, whole.prepare(workers, None) as prepared:
            return by_product({each.attempt.name: each.counter.counted() for each in prepared})


@contextmanager
def open_run(
    products: Products, seed: int | None, measurements: PathName | None, draw_again: bool
) -> Iterator["WholeRun"]:
    """Lock each product's folder, and settle where its measurements will come from."""
    out, names = products.out, list(products.pipelines)
    if measurements is not None and seed is not None:
        raise UserError("a seed cannot go with another release's measurements, which are drawn already")
    resuming.refuse_nested(out, products.pipelines[names[0]])
    if not products.plain:
        resuming.refuse_other_products(out, names)
    history, shares = History.find(out, _REMEDY), _shares(products, measurements)
    whole_rho = guarantee_of(products.pipelines[names[0]].privacy)[0]
    attempts: list[Attempt] = []
    with ExitStack() as locks:
        for name, pipeline in products.with_shares(shares).items():
            with about(name):
                workspace = Workspace(out / name, product=not products.plain)
                other = None if measurements is None else Path(measurements, name)
                chosen, geography = resuming.as_measured_before(pipeline, workspace, other), None
                if other is None and is_open(chosen):
                    chosen, geography = read_and_choose(chosen)
                design = Design.of(chosen)
                locks.enter_context(open_workspace(workspace))
                before = {each.workspace.out: each.outcome for each in attempts}
                origin: Origin
                if other is None:
                    unfinished = resuming.FromUnfinished.find(design, workspace)
                    if not (unfinished or workspace.finished) and (
                        not chosen.input or chosen.input.path is None
                    ):
                        raise UserError(_NO_INPUT)
                    origin = unfinished or FromInput.of(design, _seed_of(name, seed), before, geography)
                else:
                    origin = FromRelease.of(design, resuming.finished_release(other, workspace.product))
                    resuming.refuse_other_input(origin.measurements, design.pipeline, history, workspace)
                waits = any(each.release in before for each in design.rules.borrowed)
                attempts.append(Attempt(workspace, origin, history, draw_again, whole_rho, waits))
        yield WholeRun(out, attempts, shares)


def _shares(products: Products, measurements: PathName | None) -> Mapping[str, Fraction]:
    """Shares that are left to the engine stay as they were measured, perhaps by another version."""
    stored = read_shares(products.out if measurements is None else Path(measurements))
    if products.plain or (not stored and measurements is None):
        return products.shares
    if list(stored) != list(products.pipelines):
        raise UserError(f"{measurements} does not hold the products {', '.join(products.pipelines)}")
    return stored | dict(products.declared_shares)


def _seed_of(product: str, seed: int | None) -> int | None:
    """With one seed, queries of one name would get the same noise in two products."""
    if seed is None or product == PLAIN:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {product}".encode()).digest()[:7])


@dataclass(frozen=True, eq=False)
class WholeRun:
    """One command's work on all the products."""

    out: Path
    attempts: Sequence[Attempt]
    shares: Mapping[str, Fraction]

    @cached_property
    def pending(self) -> list[Attempt]:
        """The products that were unfinished when the command began."""
        return [each for each in self.attempts if not each.workspace.finished]

    def complete(self, workers: int | None, address: str | None) -> dict[str, Release]:
        threads, releases = worker_count(workers), {}
        for attempt in self.attempts:
            if attempt not in self.pending:
                with about(attempt.name):  # While others wait for it, its input must not stop them.
                    releases[attempt.name] = attempt.confirm(threads, compare_input=not self.pending)
        if PLAIN not in releases:
            check_together(releases)
        if not self.pending:
            return releases
        with self.prepare(workers, address) as prepared:
            threads = self._processes(workers)  # Each holds a batch as it verifies.
            self._measure(prepared)
            for each in prepared:
                if each.attempt.waits:
                    each.tie({self.out / name: release for name, release in releases.items()})
                each.make_tables()
                if each is not prepared[-1]:
                    releases[each.attempt.name] = each.finish(threads)
        # The workers have gone, and freed their memory.
        return releases | {prepared[-1].attempt.name: prepared[-1].finish(threads)}

    @contextmanager
    def prepare(self, workers: int | None, address: str | None) -> Iterator[list[PreparedRun]]:
        """Make every refusal of any product, the cheapest first. The scheduler stays open in the block."""
        self._bill.check()
        costs, prepared = self._costs, []
        last = self.pending[-1]  # Its scratch folder lasts the longest.
        check_disk(
            last.workspace.folder, sum(own.disk_bytes for each, own in costs.items() if not each.earlier)
        )
        processes = self._processes(workers)
        public = all(each.origin.reads_public for each in self.pending)
        addresses = spare_addresses()
        with open_scheduler(processes, address, last.run.folder, public=public) as scheduler:
            for each in self.pending:
                with about(each.name):
                    prepared.append(each.prepare(scheduler, self._run))
                    # A run that has drawn may try to finish, and a given cluster has its own memory.
                    if isinstance(each.origin, FromInput) and not (each.earlier or address):
                        known = estimate_costs(
                            each.origin.design, each.batched, prepared[-1].counter.records + 1
                        )
                        check_memory(known, processes, addresses)
            yield prepared

    @cached_property
    def _costs(self) -> dict[Attempt, Costs]:
        costs = {}
        for each in self.pending:
            with about(each.name):
                costs[each] = estimate_costs(each.origin.design, each.batched)
        return costs

    def _processes(self, workers: int | None) -> int:
        """One cluster serves the longest of the products, and must fit the largest."""
        largest = max(self._costs.values(), key=lambda own: own.worker_bytes)
        seconds = max(own.core_seconds for own in self._costs.values())
        return processes_for(replace(largest, core_seconds=seconds), workers)

    @cached_property
    def _runs(self) -> list[Run]:
        runs = []
        for each in self.pending:
            with about(each.name):
                runs.append(each.run)
        return runs

    @property
    def _run(self) -> Run:
        """As the history of draws knows the whole. A product that began anew would make it another."""
        return Run(b" ".join(run.token for run in self._runs), self.out)

    @cached_property
    def _bill(self) -> Bill:
        runs, spends = self._runs, any(isinstance(each.origin, FromInput) for each in self.pending)
        if self.pending != list(self.attempts):  # None is finished before all are paid for and drawn.
            spends = False
            for each in self.pending:
                if not (
                    each.earlier and resuming.all_drawn(each.workspace, each.earlier, each.origin.design)
                ):
                    raise UserError(
                        f"{each.workspace.out} is missing. To draw it again would spend its budget twice. "
                        "Restore it from a backup, or choose another folder, at the price of a new budget"
                    )
        return Bill.of([each.outcome for each in self.pending], runs) if spends else Bill(None, {}, [])

    def _measure(self, prepared: Sequence[PreparedRun]) -> None:
        """Begin every journal, make the one charge, and draw every product."""
        for each in prepared:
            each.begin()
        try:
            draws = [each.charge(self._bill, self._run) for each in prepared]
        except UserError:
            for attempt in self.pending:
                if not attempt.earlier:
                    attempt.workspace.abandon()
            raise
        if PLAIN not in self.shares:
            self.out.mkdir(exist_ok=True)
            if not all(each.origin.private for each in self.attempts):
                self.out.chmod(0o700)
            write_shares(self.out, self.shares)
        for each, own in zip(prepared, draws, strict=True):
            each.measure(own)
