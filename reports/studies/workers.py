"""Where a sweep's points run: in this process, on all cores, or on a Dask cluster."""

import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from ctaflow.reports.studies.outcome import Outcome, failure
from ctaflow.sim.errors import CtaflowError, InputError
from ctaflow.sim.processes import processes

Key = TypeVar("Key")
Task: TypeAlias = Callable[[], Outcome]
Tasks: TypeAlias = Iterable[tuple[Key, Task]]
Outcomes: TypeAlias = Generator[tuple[Key, Outcome], None, None]
Start: TypeAlias = Callable[[], AbstractContextManager[Executor]]
_Done: TypeAlias = tuple[list[Outcome], float]
"""A batch's outcomes, and the seconds that its slowest task took."""

_BATCH_S = 0.1
"""Quick tasks are sent in batches of about this many seconds, as sending one costs more than running it."""
_SENDING_S = 0.002
_BATCHES_PER_WORKER = 3
"""This many batches in flight keep a worker busy, without holding a million points in memory."""
_CONNECT_S = 10
_DIED = "its worker died, perhaps for lack of memory"


def run_here(tasks: Tasks[Key]) -> Outcomes[Key]:
    """Runs the tasks in this process, and yields their outcomes in order."""
    return ((key, _guarded(task)) for key, task in tasks)


def run_on_cores(tasks: Tasks[Key], jobs: int | None) -> Outcomes[Key]:
    """Runs the tasks in `jobs` processes, by default one a core, and yields each outcome as it ends."""
    import loky

    workers = jobs or loky.cpu_count()
    return _run(tasks, partial(processes, workers), workers)


def run_on_dask(tasks: Tasks[Key], scheduler: str, jobs: int | None) -> Outcomes[Key]:
    """Runs the tasks on Dask. `scheduler` is an address, or `local` for a private cluster on this machine."""
    with _dask_client(scheduler, jobs) as client:
        yield from _run(
            tasks, lambda: nullcontext(client.get_executor(pure=False)), sum(client.nthreads().values())
        )


def _run(tasks: Tasks[Key], start: Start, workers: int) -> Outcomes[Key]:
    """Runs the tasks on executors from `start`.

    If a worker dies, each task that was lost runs again alone, so that only the one that kills it fails.
    """
    remaining = iter(tasks)
    while True:
        suspects: list[tuple[Key, Task]] = []
        with start() as executor:
            yield from _stream(executor, remaining, max(workers, 1) * _BATCHES_PER_WORKER, suspects)
        if not suspects:
            return
        yield from _one_by_one(deque(suspects), start)


def _one_by_one(tasks: deque[tuple[Key, Task]], start: Start) -> Outcomes[Key]:
    while tasks:
        with start() as executor:
            if error := executor.submit(Outcome, "ok").exception():
                raise CtaflowError(f"the workers can't run ctaflow: {failure(error).reason}. Try --jobs 1")
            while tasks and not error:
                key, task = tasks.popleft()
                future = executor.submit(_guarded, task)
                error = future.exception()
                yield key, Outcome("failed", _DIED) if error else future.result()


def _stream(
    executor: Executor, tasks: Iterator[tuple[Key, Task]], window: int, suspects: list[tuple[Key, Task]]
) -> Outcomes[Key]:
    """Keeps `window` batches running, and yields their outcomes.

    When the executor breaks, its lost tasks are added to `suspects`, and no more are submitted.
    """
    running: dict[Future[_Done], list[tuple[Key, Task]]] = {}
    finished: queue.SimpleQueue[Future[_Done]] = queue.SimpleQueue()
    size = 1
    while True:
        while not suspects and len(running) < window and (batch := list(islice(tasks, size))):
            try:
                future = executor.submit(_run_batch, [task for _, task in batch])
            except BrokenExecutor:
                suspects += batch
            else:
                running[future] = batch
                future.add_done_callback(finished.put)
        if not running:
            return
        future = finished.get()
        batch = running.pop(future)
        if future.cancelled() or future.exception():
            suspects += batch
            continue
        outcomes, slowest_s = future.result()
        size = min(int(_BATCH_S / (slowest_s + _SENDING_S)) + 1, 2 * size)
        yield from zip((key for key, _ in batch), outcomes, strict=True)


def _run_batch(tasks: list[Task]) -> _Done:
    outcomes, slowest_s = [], 0.0
    for task in tasks:
        start_s = time.perf_counter()
        outcomes.append(_guarded(task))
        slowest_s = max(slowest_s, time.perf_counter() - start_s)
    return outcomes, slowest_s


def _guarded(task: Task) -> Outcome:
    try:
        return task()
    except Exception as error:  # Whatever is wrong with one point, the others must go on.
        return failure(error)


@contextmanager
def _dask_client(scheduler: str, jobs: int | None) -> Iterator[Any]:
    try:
        import distributed
    except ImportError:
        raise InputError(
            'Dask is not installed. It comes with the cluster extra: pip install ".[cluster]" in a clone'
        ) from None
    with ExitStack() as stack:
        address = stack.enter_context(_local_cluster(jobs)) if scheduler == "local" else scheduler
        try:
            client = stack.enter_context(
                distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
            )
            client.wait_for_workers(1, timeout=_CONNECT_S)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask cluster with a worker answers at {scheduler}: {error}") from None
        yield client


def _local_cluster(jobs: int | None) -> AbstractContextManager[Any]:
    """Returns a cluster that listens on loopback alone, since whoever reaches a scheduler can run code."""
    import distributed

    cluster: AbstractContextManager[Any] = distributed.LocalCluster(
        n_workers=jobs,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    return cluster
