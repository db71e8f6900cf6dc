"""Dask graphs over batches, the schedulers that run them, and signs of life from a long stage."""

from __future__ import annotations

import logging
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from tqdm import tqdm

from topdown.common import remote
from topdown.common.errors import UserError

if TYPE_CHECKING:
    from topdown.geography.batches import Batch

Graph = dict[str, Any]
Key = TypeVar("Key")
Result = TypeVar("Result")

_QUIET_SECONDS = 1
"""A stage that is over sooner is not shown."""
_BAR_SECONDS = 0.25
_LINE_SECONDS = 5, 30
"""Lines start at the first interval, and thin out to the second."""
_log = logging.getLogger("topdown")


def worker_count(asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise UserError(f"workers must be at least 1, not {asked}")
    return asked or int(CPU_COUNT)


def flat_graph(stage: str, batches: Sequence[Batch], task: Callable[..., Any], shared: object) -> Graph:
    """`task(shared, batch)` for each batch, in any order. Its key is the stage, a dash and the batch's."""
    return _graph(stage, {batch: [] for batch in batches}, task, shared, False)


def upward_graph(
    stage: str, batches: Sequence[Batch], task: Callable[..., Any], shared: object, pass_results: bool = False
) -> Graph:
    """As `flat_graph`, with children first. Their results are further arguments if `pass_results`."""
    return _graph(stage, {batch: batch.child_keys for batch in batches}, task, shared, pass_results)


def downward_graph(stage: str, batches: Sequence[Batch], task: Callable[..., Any], shared: object) -> Graph:
    """As `flat_graph`, with parents first."""
    return _graph(
        stage, {batch: [batch.parent_key] * (batch.depth > 0) for batch in batches}, task, shared, False
    )


@dataclass(frozen=True)
class Scheduler:
    """A `distributed.Client`, or else threads of this process."""

    client: Any = None
    threads: int = 1

    def run(self, title: str, graph: Graph, keys: Sequence[str] | None = None) -> dict[str, Any]:
        """The results of `keys`, which by default are all the tasks."""
        tasks = [key for key, node in graph.items() if isinstance(node, Task)]
        keys = tasks if keys is None else list(keys)
        with progress(title, len(keys if self.client else tasks)) as advance:
            if self.client:
                results = remote.run_graph(self.client, graph, keys, advance)
            else:
                results = self._here(graph, keys, advance)
        return dict(zip(keys, results, strict=True))

    def each(
        self,
        title: str,
        task: Callable[..., Result],
        calls: Mapping[Key, Sequence[object]],
        skip: Callable[[Key], bool] = lambda key: False,
        if_killed: Callable[[Key], Result] | None = None,
    ) -> Iterator[tuple[Key, Result]]:
        """The key and the result of `task(*arguments)` for each of the independent `calls`, as they end.

        A call's first argument may be large: each such object goes to the cluster once. `skip` is asked
        just before a call starts. A call that ends every worker that tries it is an error, unless
        `if_killed` gives its result.
        """
        wanted = ((key, arguments) for key, arguments in calls.items() if not skip(key))
        if self.client:
            results = remote.run_calls(self.client, task, wanted, skip, if_killed)
        else:
            results = ((key, task(*arguments)) for key, arguments in wanted)
        with progress(title, len(calls), "run") as advance:
            for result in results:
                yield result
                advance()

    def warm_up(self, task: Callable[..., None], *arguments: object) -> None:
        """Have each worker of a cluster call this, while we go on. Nothing may depend on it."""
        if self.client:
            remote.start_everywhere(self.client, task, *arguments)

    def run_light(
        self, title: str, stage: str, batches: Sequence[Batch], task: Callable[..., Any], shared: object
    ) -> dict[Batch, Any]:
        """Each batch's result, children first, for work that takes little longer than scheduling it.

        So the lowest batches have no tasks of their own, and run in their parent's.
        """
        lowest = {batch.key: batch for batch in batches if batch.depth and not batch.children}
        graph: Graph = {"shared": DataNode("shared", shared)}
        for batch in batches:
            if batch.key not in lowest:
                key, own = f"{stage}-{batch.key}", [lowest[k] for k in batch.child_keys if k in lowest]
                before = [TaskRef(f"{stage}-{k}") for k in batch.child_keys if k not in lowest]
                graph[key] = Task(key, _in_turn, task, TaskRef("shared"), [*own, batch], *before)
        return {batch: result for done in self.run(title, graph).values() for batch, result in done}

    def _here(self, graph: Graph, keys: list[str], advance: Callable[[], object]) -> Any:
        callbacks = [Callback(posttask=lambda *_: advance())._callback]
        if self.threads == 1:
            return dask.local.get_sync(graph, keys, callbacks=callbacks)
        return dask.threaded.get(graph, keys, callbacks=callbacks, num_workers=self.threads)


@contextmanager
def progress(title: str, total: int | None = None, unit: str = "batch") -> Iterator[Callable[[], object]]:
    """Show a stage of `total` steps. Call what it gives after each step.

    A thread does the showing, so the clock runs on however long one step takes.
    """
    steps: list[None] = []
    start, over = time.monotonic(), threading.Event()
    show = _show_bar if sys.stderr.isatty() else _show_lines
    thread = threading.Thread(target=show, args=(title, total, unit, steps, over), daemon=True)
    if shown := _log.isEnabledFor(logging.INFO):
        thread.start()
    try:
        yield lambda: steps.append(None)
    finally:
        over.set()
        if shown:
            thread.join()
    seconds = time.monotonic() - start
    _log.log(logging.INFO if seconds >= _QUIET_SECONDS else logging.DEBUG, "%s took %.1f s", title, seconds)


def _show_bar(title: str, total: int | None, unit: str, steps: list[None], over: threading.Event) -> None:
    layout = None if total else "{desc} [{elapsed}]"
    columns, lines = shutil.get_terminal_size()  # On a terminal that states no size, tqdm would show nothing.
    shape: dict[str, Any] = {"bar_format": layout, "ncols": columns - 1, "nrows": lines, "leave": False}
    with tqdm(desc=title, total=total, unit=unit, delay=_QUIET_SECONDS, miniters=0, **shape) as bar:
        while not over.wait(_BAR_SECONDS):
            bar.update(len(steps) - bar.n)


def _show_lines(title: str, total: int | None, unit: str, steps: list[None], over: threading.Event) -> None:
    start, (shortest, longest) = time.monotonic(), _LINE_SECONDS
    while not over.wait(min(max(time.monotonic() - start, shortest), longest)):
        place = f"{unit} {min(len(steps) + 1, total):,} of {total:,}" if total else "still at work"
        _log.info("%s: %s after %.0f s", title, place, time.monotonic() - start)


def _graph(
    stage: str, needs: Mapping[Batch, list[str]], task: Callable[..., Any], shared: object, pass_results: bool
) -> Graph:
    graph: Graph = {"shared": DataNode("shared", shared)}
    for batch, others in needs.items():
        key, before = f"{stage}-{batch.key}", [TaskRef(f"{stage}-{other}") for other in others]
        graph[key] = Task(key, _call, task, pass_results, TaskRef("shared"), batch, *before)
    return graph


def _call(task: Callable[..., Any], pass_results: bool, shared: object, batch: Batch, *before: Any) -> Any:
    return task(shared, batch, *(before if pass_results else ()))


def _in_turn(
    task: Callable[..., Any], shared: object, batches: list[Batch], *_: Any
) -> list[tuple[Batch, Any]]:
    return [(batch, task(shared, batch)) for batch in batches]
