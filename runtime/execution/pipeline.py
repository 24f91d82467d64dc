"""A prepared pipeline: a case on its GPUs, to be called again and again."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from ctaflow.runtime.cuda import small_kernels, tensors
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.cuda.handles import Matrix, Stream
from ctaflow.runtime.execution.calls import Calls
from ctaflow.runtime.execution.executor import Executor, Start
from ctaflow.runtime.execution.handing_in import Scatter, ShardView, shard_views
from ctaflow.runtime.execution.loading import Loading, planned_for_calls
from ctaflow.runtime.launchers.buffers import without_replicas
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.ranks.flags import Flags
from ctaflow.runtime.weights.given import GivenWeights
from ctaflow.sim import limits
from ctaflow.sim.case import Case
from ctaflow.sim.errors import CtaflowError, InputError, check_count
from ctaflow.sim.ops.regions import Region

_KEPT_TOKEN_COUNTS = 64
_KEPT_STREAMS = 8


class ShardArray(NamedTuple):
    """A shard of the input or the output, as an array over the pipeline's own memory."""

    device: int
    rows: slice
    columns: slice
    array: Any
    """A CuPy BF16 array."""


class _Bound(NamedTuple):
    """The launches and copies that have been prepared for one token count."""

    start: Start
    start_scattered: Start
    """Starts the run once only the shards `inputs` have been filled."""
    inputs: list[ShardView]
    outputs: list[ShardView]
    """The shards of the output, with only one of any replicas."""


def prepare(
    case: Case,
    weights: GivenWeights | None = None,
    *,
    graph: bool = True,
    deadline_s: float | None = None,
    stream_wait: bool = False,
    processes: bool = False,
) -> "Pipeline":
    """Loads a case onto this machine's GPUs. The planner fills in any setting that is unset.

    `weights` are random by default, and may be just one (outputs, inputs) matrix for each layer. Whole
    layers take theirs as `prepare_model` does. With `graph`, calls replay a CUDA graph.
    `deadline_s` is how long a CTA waits for a tile: 5 s or more if None.
    `stream_wait` holds each consumer in its stream until its first tile is ready, so that its SMs don't spin.
    Several GPUs each get a process of their own, and with `processes` so do partitions.
    """
    workload = case.workload
    if workload.scope == "model":
        raise InputError("a whole model takes token ids, so use prepare_model")
    if workload.decoder and (workload.cached or workload.requests > 1):
        raise InputError("prepared layers take one cold prompt; for pasts and batches, use prepare_model")
    options = StageOptions(deadline_s=deadline_s, stream_wait=stream_wait)
    return Pipeline(planned_for_calls(get_driver(), case, weights, options, processes=processes), graph=graph)


class Pipeline:
    """A case on its GPUs, which `prepare` makes. Use it from one thread.

    Calls return at once, and their work is ordered with the caller's stream.
    """

    def __init__(self, loading: Loading, *, graph: bool = True) -> None:
        self.case = loading.case
        """The case that was loaded, with every setting that its strategy uses filled in."""
        self._calls = calls = Calls(loading, functools.partial(_Runs, graph=graph))
        self._driver, self._gpu, self._in_ranks = calls.driver, calls.gpu, loading.in_ranks
        self._tokens, self._abort_flag = self.case.workload.rows, calls.control.abort_flag
        self._handover, home = self._driver.event(self._gpu), home_stream(self._driver, self._gpu)
        self._kept: dict[int, _Bound] = {}
        self._last = _LastCall(calls, home.handle, self._kept)
        weakref.finalize(self, self._last.wait_quietly).atexit = False
        spoiler = functools.partial(
            small_kernels.spoiler, self._driver, flag_address=calls.control.abort_address
        )
        self._spoiler = functools.lru_cache(_KEPT_STREAMS)(spoiler)
        self._spoiler(home)  # Loads its kernel ahead of the first run.
        self._bound(self._tokens)

    def __repr__(self) -> str:
        return described("Pipeline", self.case)

    def __call__(self, x: Any, *, out: Any = None) -> Any:
        """Runs on a BF16 CuPy array or PyTorch tensor of shape (..., width), and returns one of its kind.

        If the run stalls, the output is all NaN, and `synchronize` or the next call raises StallError.
        """
        driver, gpu, dims = self._driver, self._gpu, self.case.workload.dims
        x = tensors.contiguous(driver, "the input", x)
        source = tensors.as_matrix(driver, "the input", x, gpu, dims[0])
        out = tensors.empty(driver, gpu, (*x.shape[:-1], dims[-1]), like=x) if out is None else out
        target = tensors.as_matrix(driver, "out", out, gpu, dims[-1])
        if target.rows != source.rows:
            raise InputError(f"out has {target.rows} rows, and the input has {source.rows}")
        if source.rows:
            self._call(source, target, tensors.current_stream(driver, gpu, x))
        return out

    def launch(self, tokens: int | None = None, *, stream: Any = None) -> None:
        """Runs on what `inputs` hold and leaves the result in `outputs`, with no copy.

        `stream` is a CuPy or PyTorch stream of the first GPU; by default CuPy's current one.
        """
        # Each Python call adds a few per cent to the host's time, so the usual case makes few.
        tokens, last = self._tokens if tokens is None else tokens, self._last
        bound = self._kept.get(tokens) or self._bound(tokens)
        stream = stream or self._driver.cupy.cuda.get_current_stream(self._gpu)
        bound.start(
            last.handle if stream is last.stream and not self._abort_flag[0] else self._follow(stream)
        )

    def inputs(self, tokens: int | None = None) -> tuple[ShardArray, ...]:
        """Returns the shards that `launch` reads. Fill every one, as replicas are separate copies.

        `launch` waits for no stream of another GPU than the first, so writes there must have ended.
        """
        return self._shards(self._calls.plan.inputs, tokens)

    def outputs(self, tokens: int | None = None) -> tuple[ShardArray, ...]:
        """Returns the shards that `launch` writes. They are valid from `synchronize` until the next run."""
        return self._shards(self._calls.plan.outputs, tokens)

    def synchronize(self) -> None:
        """Waits for every run so far. Raises StallError if one stalled; the next run starts afresh."""
        self._last.wait()

    def _call(self, source: Matrix, target: Matrix, caller: Any) -> None:
        driver, bound = self._driver, self._bound(source.rows)
        stream = Stream(self._gpu, self._follow(caller))
        for piece in bound.inputs:
            driver.copy(stream, piece.view, source.cut(piece.rows, piece.columns))()
        bound.start_scattered(stream.handle)
        for piece in bound.outputs:
            driver.copy(stream, target.cut(piece.rows, piece.columns), piece.view)()
        if self._in_ranks or self._calls.plan.tiled:
            self._spoiler(stream)(target)

    def _follow(self, stream: Any) -> int:
        """Makes the stream wait for the last run, which uses the same buffers, and returns its handle."""
        if self._abort_flag[0]:
            self.synchronize()
        last = self._last
        if stream is not last.stream:
            handle = tensors.handle_of(stream)
            if handle != last.handle:
                self._driver.record(Stream(self._gpu, last.handle), self._handover)
                self._driver.wait_event(Stream(self._gpu, handle), self._handover)
            last.stream, last.handle = stream, handle
        return last.handle

    def _bound(self, tokens: int) -> _Bound:
        if bound := self._kept.get(tokens):
            return bound
        _check_tokens(self.case, tokens)
        if len(self._kept) == _KEPT_TOKEN_COUNTS:
            self._last.wait()  # A run in flight may still read the tables that are freed here.
            del self._kept[next(iter(self._kept))]
        calls = self._calls
        calls.host.call(_Runs.prepare, tokens)
        starts = (calls.starter(_Runs.starter, tokens, scattered) for scattered in (False, True))
        scatter = Scatter(shard_views(calls.buffers, calls.plan.inputs, tokens), in_ranks=self._in_ranks)
        outputs = shard_views(calls.buffers, without_replicas(calls.plan.outputs), tokens)
        self._kept[tokens] = _Bound(next(starts), next(starts), scatter.sent, outputs)
        return self._kept[tokens]

    def _shards(self, regions: Sequence[Region], tokens: int | None) -> tuple[ShardArray, ...]:
        tokens = self._tokens if tokens is None else tokens
        _check_tokens(self.case, tokens)
        return tuple(
            ShardArray(device, slice(*rows), slice(*columns), tensors.as_cupy(self._driver, view))
            for device, rows, columns, view in shard_views(self._calls.buffers, regions, tokens)
        )


def described(kind: str, case: Case) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in case.settings.given().items())
    return f"<{kind} of up to {case.workload.tokens} tokens on {case.devices} devices: {settings}>"


def _check_tokens(case: Case, tokens: int) -> None:
    check_count("tokens", tokens, limits.MAX_TOKENS)
    if tokens > case.workload.rows:
        raise InputError(
            f"{tokens:,} tokens are more than the {case.workload.rows:,} that this pipeline was prepared "
            "for; prepare it with the largest count that it will see"
        )


class _Runs:
    """Holds a pipeline's prepared runs by their number of tokens, in each process that drives devices."""

    def __init__(self, executors: Sequence[Executor], *, graph: bool) -> None:
        self.executors, self._graph = executors, graph
        self._starts: dict[int, tuple[Start, Start]] = {}

    def prepare(self, tokens: int) -> None:
        """Prepares a run. It drops the oldest if there are too many, as the Pipeline does."""
        if len(self._starts) == _KEPT_TOKEN_COUNTS:
            del self._starts[next(iter(self._starts))]
        (executor,) = self.executors
        world, start = executor.world, executor.starter(executor.bind(tokens), graph=self._graph)
        shards = shard_views(executor.buffers, executor.plan.inputs, tokens)
        scatter = Scatter(shards, in_ranks=world.rank is not None)

        def forward_and_start(handle: int) -> None:
            stream = Stream(world.gpu, handle)
            for target, source in scatter.forwards(world.rank or 0):
                world.driver.copy(stream, target, source)()
            world.service(Flags).barrier(stream)
            start(handle)

        self._starts[tokens] = start, forward_and_start if scatter.is_forwarded else start

    def starter(self, tokens: int, scattered: bool) -> Start:
        return self._starts[tokens][scattered]


class _LastCall:
    """Remembers the latest run's stream. It outlives its Pipeline, so that run's memory stays alive."""

    def __init__(self, calls: Calls[_Runs], handle: int, in_use: object) -> None:
        self._calls, self._in_use = calls, in_use
        self.handle = handle
        self.stream: Any = None
        """The caller's stream object, which is held so that `handle` stays valid."""

    def wait(self) -> None:
        self._calls.wait(self.handle)

    def wait_quietly(self) -> None:
        with contextlib.suppress(CtaflowError):
            self.wait()
