"""`topdown run` and `topdown check`, which take a file's products through each stage together.

All are read and may be refused. Then comes one charge, and all are drawn. Only then are their tables made,
in order, each tied to those before it. A plain pipeline is the case of one product.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import pandas as pd

from topdown.common.errors import UserError
from topdown.common.schedule import worker_count
from topdown.engine import resuming
from topdown.engine.attempt import Attempt, DrawOptions, Draws, FromInput, FromRelease
from topdown.engine.cluster import check_workers, open_scheduler, processes_for, workers_that_fit
from topdown.engine.costs import Costs, check_disk, check_memory, estimate_costs, spare_addresses
from topdown.engine.counting import Counted
from topdown.engine.history import History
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

_Result = TypeVar("_Result")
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
    threads = worker_count(workers)
    with _open_attempts(products, seed, measurements, draw_again) as (attempts, shares):
        releases = _confirm(attempts, threads)
        if pending := [each for each in attempts if each.name not in releases]:
            whole = _WholeRun(products.out, pending, workers, scheduler, is_partial=bool(releases))
            releases = whole.complete(shares, releases)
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
        with (
            _open_attempts(products, seed, None, draw_again) as (attempts, _),
            _WholeRun(products.out, attempts, workers).prepared(),
        ):
            return by_product(
                {each.name: each.counter.counted() for each in attempts if isinstance(each, FromInput)}
            )


@contextmanager
def _open_attempts(
    products: Products, seed: int | None, measurements: PathName | None, draw_again: bool
) -> Iterator[tuple[list[Attempt], Mapping[str, Fraction]]]:
    """Lock each product's folder, and settle its share and where its measurements will come from."""
    out, first = products.out, next(iter(products.pipelines.values()))
    if measurements is not None and seed is not None:
        raise UserError("a seed cannot go with another release's measurements, which are drawn already")
    resuming.refuse_folder(out, first, [] if products.plain else list(products.pipelines))
    options = DrawOptions(seed, draw_again, History.find(out, _REMEDY), guarantee_of(first.privacy)[0])
    shares = _shares(products, measurements)
    attempts: list[Attempt] = []
    with ExitStack() as locks:
        for name, pipeline in products.with_shares(shares).items():
            with about(name):
                workspace = Workspace(out / name, product=not products.plain)
                other = None if measurements is None else Path(measurements, name)
                place = replace(workspace, out=other.resolve()) if other else workspace
                chosen, geography = resuming.as_measured_before(pipeline, place), None
                if not other and is_open(chosen):
                    chosen, geography = read_and_choose(chosen)
                design = Design.of(chosen)
                locks.enter_context(open_workspace(workspace))
                before = {each.workspace.out: each.outcome for each in attempts}
                if other:
                    source = resuming.other_measurements(other, design.pipeline, workspace.product)
                    resuming.refuse_other_input(source, design.pipeline, options.history, workspace)
                    attempts.append(FromRelease(workspace, design, before, source))
                elif own := resuming.own_measurements(workspace, design):
                    attempts.append(FromRelease(workspace, design, before, own))
                elif workspace.finished or (chosen.input and chosen.input.path is not None):
                    attempts.append(FromInput(workspace, design, before, options, geography))
                else:
                    raise UserError(_NO_INPUT)
        yield attempts, shares


def _shares(products: Products, measurements: PathName | None) -> Mapping[str, Fraction]:
    """Shares that are left to the engine stay as they were measured, perhaps by another version."""
    stored = read_shares(products.out if measurements is None else Path(measurements))
    if products.plain or (not stored and measurements is None):
        return products.shares
    if list(stored) != list(products.pipelines):
        raise UserError(f"{measurements} does not hold the products {', '.join(products.pipelines)}")
    return stored | dict(products.declared_shares)


def _confirm(attempts: Sequence[Attempt], threads: int) -> dict[str, Release]:
    """The products that are finished already."""
    finished, releases = [each for each in attempts if each.workspace.finished], {}
    for each in finished:
        with about(each.name):
            releases[each.name] = each.confirm(threads)
            # While others wait for it, its input must not stop them.
            if isinstance(each, FromInput) and len(finished) == len(attempts):
                resuming.refuse_other_input(
                    each.outcome, each.design.pipeline, each.options.history, each.workspace
                )
        _log.warning("%s already holds this pipeline's release, so nothing was drawn.", each.workspace.out)
    if PLAIN not in releases:
        check_together(releases)
    return releases


@dataclass(eq=False)
class _WholeRun:
    """One command's work on all the unfinished products. It `is_partial` if others are finished."""

    out: Path
    attempts: Sequence[Attempt]
    workers: int | None
    address: str | None = None
    is_partial: bool = False

    def complete(self, shares: Mapping[str, Fraction], finished: Mapping[str, Release]) -> dict[str, Release]:
        releases, last = dict(finished), self.attempts[-1]
        with self.prepared() as processes:
            draws = self._charge()
            if PLAIN not in shares:
                self.out.mkdir(exist_ok=True)
                if not all(each.private for each in self.attempts):
                    self.out.chmod(0o700)
                write_shares(self.out, shares)
            for each, own in zip(self.attempts, draws, strict=True):
                each.measure(own)
            for each in self.attempts:
                if each.waits:
                    each.tie({self.out / name: release for name, release in releases.items()})
                each.make_tables()
                if each is not last:
                    releases[each.name] = each.finish(processes)
        return releases | {
            last.name: last.finish(processes)
        }  # The workers have gone, and freed their memory.

    @contextmanager
    def prepared(self) -> Iterator[int]:
        """Make every refusal of any product, the cheapest first, and keep the scheduler open.

        Gives the number of batches that this machine is to hold at once.
        """
        runs = self._each(lambda each: each.run)
        self._bill.check()
        likely = self._each(lambda each: estimate_costs(each.design, each.batched))
        disk = sum(
            own.disk_bytes for each, own in zip(self.attempts, likely, strict=True) if not each.resumed
        )
        check_disk(runs[-1].folder.parent, disk)
        # As the history of draws knows the whole. A product that began anew would make it another.
        whole = Run(b" ".join(run.token for run in runs), self.out)
        public = all(each.reads_public for each in self.attempts)
        # The last product's scratch folder lasts the longest.
        opened = partial(open_scheduler, address=self.address, folder=runs[-1].folder, public=public)
        processes, addresses = processes_for(_greatest(likely), self.workers), spare_addresses()
        with ExitStack() as cluster:
            scheduler = cluster.enter_context(opened(processes))
            self._each(lambda each: each.prepare(scheduler, whole))
            bound = _greatest(
                [estimate_costs(each.design, each.batched, each.records()) for each in self.attempts]
            )
            if processes > 1 and (fewer := workers_that_fit(self.workers, bound.memory_bytes)) < processes:
                processes = fewer
                cluster.close()
                scheduler = cluster.enter_context(opened(processes))
                for each in self.attempts:
                    each.stages = replace(each.stages, scheduler=scheduler)
            try:
                check_memory(bound, processes, addresses)
                if self.address:
                    check_workers(bound, scheduler.client)
            except UserError as error:
                if not any(each.workspace.has_drawn(each.journal) for each in self.attempts):
                    raise
                _log.warning("Noise is drawn already, so this will try to finish, but %s.", error)
            yield processes

    def _each(self, step: Callable[[Attempt], _Result]) -> list[_Result]:
        results = []
        for each in self.attempts:
            with about(each.name):
                results.append(step(each))
        return results

    @cached_property
    def _bill(self) -> Bill:
        if not self.is_partial and any(isinstance(each, FromInput) for each in self.attempts):
            return Bill.of([each.outcome for each in self.attempts], [each.run for each in self.attempts])
        for each in self.attempts if self.is_partial else ():  # None is finished before all are drawn.
            if not (each.resumed and resuming.all_drawn(each.workspace, each.resumed, each.design)):
                raise UserError(
                    f"{each.workspace.out} is missing. To draw it again would spend its budget twice. "
                    "Restore it from a backup, or choose another folder, at the price of a new budget"
                )
        return Bill(None, {}, [])

    def _charge(self) -> list[Draws]:
        """Make the one charge. Every journal comes before it, so that a crash cannot be charged twice."""
        new = [each for each in self.attempts if not each.resumed]
        for each in self.attempts:
            if each.workspace.out.exists() and not each.private:
                each.workspace.out.chmod(0o700)
        for each in new:
            each.workspace.begin(each.journal)
        try:
            return [each.charge(self._bill) for each in self.attempts]
        except UserError:
            for each in new:
                each.workspace.abandon()
            raise


def _greatest(costs: Sequence[Costs]) -> Costs:
    """One cluster serves the longest of the products, and must fit the largest."""
    batch_bytes = map(max, zip_longest(*(each.batch_bytes for each in costs), fillvalue=0))
    return replace(
        max(costs, key=lambda each: each.main_bytes),
        core_seconds=max(each.core_seconds for each in costs),
        batch_bytes=list(batch_bytes),
    )
