"""Tasks over batches, the schedulers that run them, and signs of life from a long stage."""

import logging
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Protocol, TypeVar

import dask
import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from tqdm import tqdm

from topdown.common.errors import UserError

Order = Literal["any", "downward", "upward", "light", "merging"]
"""`downward` takes parents first, and the last three take children first.

`light` is for work that takes little longer than scheduling it, so the lowest batches run in their parent's
task. `merging` gives a task its children's results as further arguments, and keeps only those of the top.
"""
Key = TypeVar("Key")
Result = TypeVar("Result")

_CALLS_PER_THREAD = 2
"""One runs and one waits, so no worker is idle, and few have started when the caller wants to skip some."""
_QUIET_SECONDS = 1
"""A stage that is over sooner is not shown."""
_BAR_SECONDS = 0.25
_LINE_SECONDS = 5, 30
"""Lines start at the first interval, and thin out to the second."""
_log = logging.getLogger("topdown")


class Node(Protocol):
    """What a scheduler needs to know of a batch. The geography has the class itself."""

    @property
    def depth(self) -> int: ...
    @property
    def key(self) -> str: ...
    @property
    def parent_key(self) -> str: ...
    @property
    def child_keys(self) -> list[str]: ...


AnyBatch = TypeVar("AnyBatch", bound=Node)


def worker_count(asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise UserError(f"workers must be at least 1, not {asked}")
    return asked or int(CPU_COUNT)


@dataclass(frozen=True)
class Scheduler:
    """A `distributed.Client`, or else threads of this process."""

    client: Any = None
    threads: int = 1

    def over(
        self,
        title: str,
        batches: Sequence[AnyBatch],
        task: Callable[..., Result],
        shared: object,
        order: Order = "any",
    ) -> dict[AnyBatch, Result]:
        """The result of `task(shared, batch)` for each batch. Those that are not given count as done."""
        if not batches:
            return {}
        # A shared scheduler would answer a key that it has seen, from another run, with the old result.
        stage, token = title.split()[0].lower(), secrets.token_hex(8)
        common = DataNode(("shared", token), shared)
        given = {batch.key for batch in batches}
        light = (each for each in batches if order == "light" and not each.child_keys)
        lowest = {each.key: each for each in light if each.parent_key in given}
        tasks = given - lowest.keys()
        graph: dict[Any, Any] = {common.key: common}
        wanted = {}
        for batch in batches:
            if batch.key in lowest:
                continue
            key = stage, token, batch.key
            own = [*(lowest[child] for child in batch.child_keys if child in lowest), batch]
            before = [TaskRef((stage, token, each)) for each in _before(batch, order) if each in tasks]
            graph[key] = Task(key, _in_turn, task, common.ref(), own, order == "merging", *before)
            if order != "merging" or not batch.depth:
                wanted[key] = own
        with progress(title, len(tasks)) as advance:
            results = self._compute(graph, list(wanted), advance)
        return {
            batch: result
            for own, done in zip(wanted.values(), results, strict=True)
            for batch, result in zip(own, done, strict=True)
        }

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
        if self.client:
            results = _each_on_cluster(self.client, task, calls, skip, if_killed)
        else:
            results = ((key, task(*arguments)) for key, arguments in calls.items() if not skip(key))
        with progress(title, len(calls), "run") as advance:
            for result in results:
                yield result
                advance()

    def warm_up(self, task: Callable[..., object], *arguments: object) -> None:
        """Have each worker of a cluster call this, while we go on. Nothing may depend on it."""
        if self.client:
            from distributed import fire_and_forget

            for worker in self.client.nthreads():
                placing = {"workers": [worker], "allow_other_workers": True}
                fire_and_forget(self.client.submit(task, *arguments, pure=False, **placing))

    def _compute(self, graph: dict[Any, Any], keys: list[Any], advance: Callable[[], object]) -> Any:
        """The results of `keys`. After a failure, closing the client drops the tasks that are left."""
        if not self.client:
            callbacks = [Callback(posttask=lambda *_: advance())._callback]
            if self.threads == 1:
                return dask.local.get_sync(graph, keys, callbacks=callbacks)
            return dask.threaded.get(graph, keys, callbacks=callbacks, num_workers=self.threads)
        from distributed import as_completed

        with _explained():
            futures = self.client.get(graph, keys, sync=False)
            for future in as_completed(futures, loop=self.client.loop):
                if future.status != "finished":
                    future.result()
                advance()
            return self.client.gather(futures)


def _before(batch: Node, order: Order) -> list[str]:
    if order == "downward":
        return [batch.parent_key]
    return [] if order == "any" else batch.child_keys


def _in_turn(
    task: Callable[..., Result], shared: object, batches: list[Node], merging: bool, *before: list[Result]
) -> list[Result]:
    children = [result for (result,) in before] if merging else []
    return [task(shared, batch, *children) for batch in batches]


def _each_on_cluster(
    client: Any,
    task: Callable[..., Result],
    calls: Mapping[Key, Sequence[object]],
    skip: Callable[[Key], bool],
    if_killed: Callable[[Key], Result] | None,
) -> Iterator[tuple[Key, Result]]:
    """See `Scheduler.each`. Dask blames all the tasks of a dead worker, so each is then tried alone."""
    from distributed import KilledWorker, as_completed

    sent: dict[int, Any] = {}
    started: dict[Any, Key] = {}
    blamed: list[Key] = []
    fresh, ending = (key for key in calls if not skip(key)), as_completed(loop=client.loop)

    def start(key: Key) -> None:
        shared, *others = calls[key]
        # It goes as a task, which Dask can repeat. Scattered data would be lost with its workers.
        if id(shared) not in sent or sent[id(shared)].status == "error":
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
                sent[id(shared)] = client.submit(lambda: shared, key=f"send-{secrets.token_hex(8)}")
        future = client.submit(task, sent[id(shared)], *others, pure=False)
        started[future] = key
        ending.add(future)

    with _explained():
        while True:
            blamed = [key for key in blamed if not skip(key)]
            if alone := bool(blamed and not started):
                start(blamed.pop(0))
            elif not blamed:
                at_once = max(_CALLS_PER_THREAD * sum(client.nthreads().values()), 1)  # A cluster may grow.
                for key in islice(fresh, max(at_once - len(started), 0)):
                    start(key)
            if not started:
                return
            future = next(ending)
            key = started.pop(future)
            try:
                yield key, future.result()
            except KilledWorker:
                if not alone:
                    blamed.append(key)
                elif if_killed:
                    yield key, if_killed(key)
                else:
                    raise


@contextmanager
def _explained() -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError

    try:
        yield
    except KilledWorker:
        raise ChildProcessError(
            "a task ended every worker that tried it, which usually means too little memory. Finished "
            "work is kept: run the same command again, with fewer workers or more memory"
        ) from None
    except (CancelledError, ClosedClientError, CommClosedError):
        raise ConnectionError(
            "the Dask scheduler went away or cancelled the work. Finished work is kept: run the same "
            "command again"
        ) from None


@contextmanager
def progress(title: str, total: int | None = None, unit: str = "batch") -> Iterator[Callable[[], object]]:
    """Show a stage of `total` steps. Call what it gives after each step.

    A thread does the showing, so the clock runs on however long one step takes.
    """
    start, done, over = time.monotonic(), 0, threading.Event()

    def advance() -> None:
        nonlocal done
        done += 1

    def show_bar() -> None:
        layout = None if total else "{desc} [{elapsed}]"
        columns, lines = shutil.get_terminal_size()  # If a terminal states no size, tqdm would show nothing.
        look: dict[str, Any] = {"bar_format": layout, "ncols": columns - 1, "nrows": lines, "leave": False}
        with tqdm(desc=title, total=total, unit=unit, delay=_QUIET_SECONDS, miniters=0, **look) as bar:
            while not over.wait(_BAR_SECONDS):
                bar.update(done - bar.n)

    def show_lines() -> None:
        shortest, longest = _LINE_SECONDS
        while not over.wait(min(max(time.monotonic() - start, shortest), longest)):
            place = f"{unit} {min(done + 1, total):,} of {total:,}" if total else "still at work"
            _log.info("%s: %s after %.0f s", title, place, time.monotonic() - start)

    thread = threading.Thread(target=show_bar if sys.stderr.isatty() else show_lines, daemon=True)
    if shown := _log.isEnabledFor(logging.INFO):
        thread.start()
    try:
        yield advance
    finally:
        over.set()
        if shown:
            thread.join()
    seconds = time.monotonic() - start
    _log.log(logging.INFO if seconds >= _QUIET_SECONDS else logging.DEBUG, "%s took %.1f s", title, seconds)
