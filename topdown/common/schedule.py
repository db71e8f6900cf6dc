"""Dask graphs over batches, the schedulers that run them, and signs of life from a long stage."""

import itertools
import logging
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import dask
import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from tqdm import tqdm

from topdown.common.errors import UserError

Graph = dict[str, Any]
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
    """What a graph needs to know of a batch. The geography has the class itself."""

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


def flat_graph(stage: str, batches: Sequence[AnyBatch], task: Callable[..., Any], shared: object) -> Graph:
    """`task(shared, batch)` for each batch, in any order. Its key is the stage, a dash and the batch's."""
    return _graph(stage, {batch: [] for batch in batches}, task, shared)


def upward_graph(
    stage: str,
    batches: Sequence[AnyBatch],
    task: Callable[..., Any],
    shared: object,
    pass_results: bool = False,
) -> Graph:
    """As `flat_graph`, with children first. Their results are further arguments if `pass_results`."""
    return _graph(stage, {batch: batch.child_keys for batch in batches}, task, shared, pass_results)


def downward_graph(
    stage: str, batches: Sequence[AnyBatch], task: Callable[..., Any], shared: object
) -> Graph:
    """As `flat_graph`, with parents first."""
    parents = {batch: [batch.parent_key] if batch.depth else [] for batch in batches}
    return _graph(stage, parents, task, shared)


def _graph(
    stage: str,
    needs: Mapping[AnyBatch, list[str]],
    task: Callable[..., Any],
    shared: object,
    pass_results: bool = False,
) -> Graph:
    graph: Graph = {"shared": DataNode("shared", shared)}
    for batch, others in needs.items():
        key = f"{stage}-{batch.key}"
        before = [TaskRef(f"{stage}-{other}") for other in others]
        graph[key] = Task(key, _call, task, pass_results, TaskRef("shared"), batch, *before)
    return graph


def _call(task: Callable[..., Any], pass_results: bool, shared: object, batch: AnyBatch, *before: Any) -> Any:
    return task(shared, batch, *(before if pass_results else ()))


def _in_turn(
    task: Callable[..., Any], shared: object, batches: list[AnyBatch], *_: Any
) -> list[tuple[AnyBatch, Any]]:
    return [(batch, task(shared, batch)) for batch in batches]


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
                results = _run_graph(self.client, graph, keys, advance)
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
            results = _run_calls(self.client, task, wanted, skip, if_killed)
        else:
            results = ((key, task(*arguments)) for key, arguments in wanted)
        with progress(title, len(calls), "run") as advance:
            for result in results:
                yield result
                advance()

    def warm_up(self, task: Callable[..., None], *arguments: object) -> None:
        """Have each worker of a cluster call this, while we go on. Nothing may depend on it."""
        if self.client:
            from distributed import fire_and_forget

            for worker in self.client.nthreads():
                placing = {"workers": [worker], "allow_other_workers": True}
                fire_and_forget(self.client.submit(task, *arguments, pure=False, **placing))

    def run_light(
        self, title: str, stage: str, batches: Sequence[AnyBatch], task: Callable[..., Any], shared: object
    ) -> dict[AnyBatch, Any]:
        """Each batch's result, children first, for work that takes little longer than scheduling it.

        So the lowest batches have no tasks of their own, and run in their parent's.
        """
        lowest = {batch.key: batch for batch in batches if batch.depth and not batch.child_keys}
        graph: Graph = {"shared": DataNode("shared", shared)}
        for batch in batches:
            if batch.key not in lowest:
                key = f"{stage}-{batch.key}"
                own = [lowest[k] for k in batch.child_keys if k in lowest]
                before = [TaskRef(f"{stage}-{k}") for k in batch.child_keys if k not in lowest]
                graph[key] = Task(key, _in_turn, task, TaskRef("shared"), [*own, batch], *before)
        return {batch: result for done in self.run(title, graph).values() for batch, result in done}

    def _here(self, graph: Graph, keys: list[str], advance: Callable[[], object]) -> Any:
        callbacks = [Callback(posttask=lambda *_: advance())._callback]
        if self.threads == 1:
            return dask.local.get_sync(graph, keys, callbacks=callbacks)
        return dask.threaded.get(graph, keys, callbacks=callbacks, num_workers=self.threads)


def _run_graph(client: Any, graph: dict[str, Any], keys: list[str], advance: Callable[[], object]) -> Any:
    """The results of `keys`. After a failure, closing the client drops the tasks that are left."""
    from distributed import as_completed

    # A shared scheduler would answer a key that it has seen, from another run, with the old result.
    run = secrets.token_hex(8)
    names = {key: (key.split("-")[0], run, key) for key in graph}
    renamed = {names[key]: node.substitute(names, key=names[key]) for key, node in graph.items()}
    with _explained():
        futures = client.get(renamed, [names[key] for key in keys], sync=False)
        for future in as_completed(futures, loop=client.loop):
            if future.status != "finished":
                future.result()
            advance()
        return client.gather(futures)


def _run_calls(
    client: Any,
    task: Callable[..., Result],
    calls: Iterator[tuple[Key, Sequence[object]]],
    skip: Callable[[Key], bool],
    if_killed: Callable[[Key], Result] | None,
) -> Iterator[tuple[Key, Result]]:
    """See `Scheduler.each`. Dask blames all the tasks of a dead worker, so each is then tried alone."""
    from distributed import KilledWorker, as_completed

    submitter, waiting = _Submitter(client, task), as_completed(loop=client.loop)
    started: dict[Any, tuple[Key, Sequence[object]]] = {}
    blamed: list[tuple[Key, Sequence[object]]] = []
    with _explained():
        while True:
            at_once = max(_CALLS_PER_THREAD * sum(client.nthreads().values()), 1)  # A cluster may grow.
            for key, arguments in itertools.islice(calls, 0 if blamed else max(at_once - len(started), 0)):
                future = submitter.submit(*arguments)
                started[future] = key, arguments
                waiting.add(future)
            if started:
                future = next(waiting)
                key, arguments = started.pop(future)
                try:
                    yield key, future.result()
                except KilledWorker:
                    blamed.append((key, arguments))
            elif blamed:
                key, arguments = blamed.pop(0)
                if not skip(key):
                    yield key, _alone(submitter, key, arguments, if_killed)
            else:
                return


class _Submitter:
    def __init__(self, client: Any, task: Callable[..., Any]) -> None:
        self._client = client
        self._task = task
        self._sent: dict[int, Any] = {}

    def submit(self, shared: object, *arguments: object) -> Any:
        """`shared` goes as a task, which Dask can repeat. Scattered data would be lost with its workers."""
        if id(shared) not in self._sent or self._sent[id(shared)].status == "error":
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
                self._sent[id(shared)] = self._client.submit(
                    _Held(shared), key=f"send-{secrets.token_hex(8)}"
                )
        return self._client.submit(self._task, self._sent[id(shared)], *arguments, pure=False)


class _Held:
    """A task that returns a value. As an argument, Dask would search the value for keys and rebuild it."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> object:
        return self._value


def _alone(
    submitter: _Submitter, key: Key, arguments: Sequence[object], if_killed: Callable[[Key], Result] | None
) -> Result:
    from distributed import KilledWorker

    try:
        result: Result = submitter.submit(*arguments).result()
    except KilledWorker:
        if if_killed is None:
            raise
        result = if_killed(key)
    return result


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
    stage = _Progress(title, total, unit)
    thread = threading.Thread(target=stage.show_bar if sys.stderr.isatty() else stage.show_lines, daemon=True)
    if shown := _log.isEnabledFor(logging.INFO):
        thread.start()
    try:
        yield stage.advance
    finally:
        stage.over.set()
        if shown:
            thread.join()
    level = logging.INFO if stage.seconds >= _QUIET_SECONDS else logging.DEBUG
    _log.log(level, "%s took %.1f s", title, stage.seconds)


@dataclass
class _Progress:
    title: str
    total: int | None
    unit: str
    done: int = 0
    start: float = field(default_factory=time.monotonic)
    over: threading.Event = field(default_factory=threading.Event)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def advance(self) -> None:
        self.done += 1

    def show_bar(self) -> None:
        layout = None if self.total else "{desc} [{elapsed}]"
        columns, lines = shutil.get_terminal_size()  # If a terminal states no size, tqdm would show nothing.
        look: dict[str, Any] = {"bar_format": layout, "ncols": columns - 1, "nrows": lines, "leave": False}
        timing: dict[str, Any] = {"delay": _QUIET_SECONDS, "miniters": 0}
        with tqdm(desc=self.title, total=self.total, unit=self.unit, **timing, **look) as bar:
            while not self.over.wait(_BAR_SECONDS):
                bar.update(self.done - bar.n)

    def show_lines(self) -> None:
        shortest, longest = _LINE_SECONDS
        while not self.over.wait(min(max(self.seconds, shortest), longest)):
            place = "still at work"
            if self.total:
                place = f"{self.unit} {min(self.done + 1, self.total):,} of {self.total:,}"
            _log.info("%s: %s after %.0f s", self.title, place, self.seconds)
