"""Work on a Dask cluster, and what its failures mean to the user. `schedule` is the way in."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar

import dask

Key = TypeVar("Key")
Result = TypeVar("Result")

_CALLS_PER_THREAD = 2
"""One runs and one waits, so no worker is idle, and few have started when the caller wants to skip some."""


def run_graph(client: Any, graph: dict[str, Any], keys: list[str], advance: Callable[[], object]) -> Any:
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


def start_everywhere(client: Any, task: Callable[..., None], *arguments: object) -> None:
    from distributed import fire_and_forget

    for worker in client.nthreads():
        future = client.submit(task, *arguments, workers=[worker], allow_other_workers=True, pure=False)
        fire_and_forget(future)


def run_calls(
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
        at_once = max(_CALLS_PER_THREAD * sum(client.nthreads().values()), 1)
        while True:
            for call in itertools.islice(calls, 0 if blamed else at_once - len(started)):
                future = submitter.submit(*call[1])
                started[future] = call
                waiting.add(future)
            if started:
                future = next(waiting)
                key, arguments = started.pop(future)
                try:
                    yield key, future.result()
                except KilledWorker:
                    blamed.append((key, arguments))
            elif not blamed:
                return
            elif not skip((call := blamed.pop(0))[0]):
                yield call[0], _alone(submitter, *call, if_killed)


class _Submitter:
    def __init__(self, client: Any, task: Callable[..., Any]) -> None:
        self._client, self._task = client, task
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
