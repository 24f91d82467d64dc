"""A prepared pipeline: a case on its GPUs, to be called again and again."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ctaflow.runtime.cuda import small_kernels, tensors
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.handles import Matrix, Stream
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.execution.handing_in import InputCopies, ShardView
from ctaflow.runtime.execution.loading import load_for_calls
from ctaflow.runtime.execution.runs import Branches, Graphs, StreamRun, as_graphs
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

    launcher: StreamRun | Graphs
    start: Callable[[int], None]
    """Starts the run in the stream whose handle it is given."""
    inputs: InputCopies
    outputs: list[ShardView]
    """The shards of the output, with only one of any replicas."""


def prepare(
    case: Case,
    weights: GivenWeights | None = None,
    *,
    graph: bool = True,
    deadline_s: float | None = None,
    stream_wait: bool = False,
) -> "Pipeline":
    """Loads a case onto this machine's GPUs. The planner fills in any setting that is unset.

    `weights` are random by default, and may be just one (outputs, inputs) matrix for each layer. Whole
    layers take theirs as `prepare_model` does. With `graph`, calls replay a CUDA graph.
    `deadline_s` is how long a CTA waits for a tile: 5 s or more if None.
    `stream_wait` holds each consumer in its stream until its first tile is ready, so that its SMs don't spin.
    """
    if case.workload.scope == "model":
        raise InputError("a whole model takes token ids, so use prepare_model")
    return Pipeline(
        *load_for_calls(case, weights, deadline_s=deadline_s, stream_wait=stream_wait), graph=graph
    )


class Pipeline:
    """A case on its GPUs, which `prepare` makes. Use it from one thread.

    Calls return at once, and their work is ordered with the caller's stream.
    """

    def __init__(self, case: Case, executor: Executor, *, graph: bool = True) -> None:
        self.case = case
        """The case that was loaded, with every setting that its strategy uses filled in."""
        self._executor, self._driver, self._graph = executor, executor.driver, graph
        self._gpu = executor.plan.devices[0].gpu
        self._tokens = case.workload.tokens
        self._abort_flag = executor.stages.abort_flag
        self._handover = self._driver.event(self._gpu)
        self._kept: dict[int, _Bound] = {}
        self._last = _LastCall(executor, home_stream(self._driver, self._gpu).handle, self._kept)
        weakref.finalize(self, self._last.wait_quietly).atexit = False
        spoiler = functools.partial(
            small_kernels.spoiler, self._driver, flag_address=executor.stages.abort_address
        )
        self._spoiler = functools.lru_cache(_KEPT_STREAMS)(spoiler)
        self._spoiler(home_stream(self._driver, self._gpu))  # Loads its kernel ahead of the first run.
        self._bound(self._tokens)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.case.settings.given().items())
        return f"<Pipeline of up to {self._tokens} tokens on {self.case.devices} devices: {settings}>"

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
        return self._shards(self._executor.plan.inputs, tokens)

    def outputs(self, tokens: int | None = None) -> tuple[ShardArray, ...]:
        """Returns the shards that `launch` writes. They are valid from `synchronize` until the next run."""
        return self._shards(self._executor.plan.outputs, tokens)

    def synchronize(self) -> None:
        """Waits for every run so far. Raises StallError if one stalled; the next run starts afresh."""
        self._last.wait()
        self._executor.stages.check()

    def _call(self, source: Matrix, target: Matrix, caller: Any) -> None:
        driver, bound = self._driver, self._bound(source.rows)
        stream = Stream(self._gpu, self._follow(caller))
        bound.inputs.enqueue(stream, source)
        bound.start(stream.handle)
        for piece in bound.outputs:
            driver.copy(stream, target.cut(piece.rows, piece.columns), piece.view)()
        if self._executor.stages.kernels:
            self._spoiler(stream)(target)

    def _follow(self, stream: Any) -> int:
        """Makes the stream wait for the last run, which uses the same buffers, and returns its handle."""
        if self._executor.stages.stalled:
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
        check_tokens(self.case, tokens)
        if len(self._kept) == _KEPT_TOKEN_COUNTS:
            self._last.wait()  # A run in flight may still read the tables that are freed here.
            del self._kept[next(iter(self._kept))]
        plan, run = self._executor.plan, self._executor.bind(tokens)
        launcher = as_graphs(plan, run) if self._graph else run
        one_of_each = {(region.columns, region.share): region for region in reversed(plan.outputs)}
        inputs = InputCopies(self._driver, self._gpu, self._pieces(plan.inputs, tokens))
        outputs = self._pieces(one_of_each.values(), tokens)
        self._kept[tokens] = _Bound(launcher, self._make_starter(launcher), inputs, outputs)
        return self._kept[tokens]

    def _make_starter(self, launcher: StreamRun | Graphs) -> Callable[[int], None]:
        driver, gpu = self._driver, self._gpu
        if isinstance(launcher, Graphs) and [stream.gpu for stream in launcher.streams] == [gpu]:
            return launcher.replays[0]
        branches, start = Branches(driver, launcher.streams), driver.event(gpu)
        executor = self._executor  # Capturing `self` would make a cycle, and delay freeing the memory.

        def start_branches(handle: int) -> None:
            try:
                branches.run(Stream(gpu, handle), start, launcher.enqueue)
            except BaseException:  # After Ctrl-C, stages that weren't launched would lag by one epoch.
                for stream in launcher.streams:
                    driver.wait(stream, executor.deadline_s)
                executor.stages.reset()
                raise

        return start_branches

    def _pieces(self, regions: Iterable[Region], tokens: int) -> list[ShardView]:
        held, view = ((region, region.share.rows(tokens)) for region in regions), self._executor.buffers.view
        return [ShardView(r.device, rows, r.columns, view(r, rows, tokens)) for r, rows in held if rows.size]

    def _shards(self, regions: Sequence[Region], tokens: int | None) -> tuple[ShardArray, ...]:
        tokens = self._tokens if tokens is None else tokens
        check_tokens(self.case, tokens)
        return tuple(
            ShardArray(device, slice(*rows), slice(*columns), tensors.as_cupy(self._driver, view))
            for device, rows, columns, view in self._pieces(regions, tokens)
        )


def check_tokens(case: Case, tokens: int) -> None:
    check_count("tokens", tokens, limits.MAX_TOKENS)
    if tokens > case.workload.tokens:
        raise InputError(
            f"{tokens:,} tokens are more than the {case.workload.tokens:,} that this pipeline was prepared "
            "for; prepare it with the largest count that it will see"
        )


class _LastCall:
    """Remembers the latest run's stream. It outlives its Pipeline, so that run's memory stays alive."""

    def __init__(self, executor: Executor, handle: int, in_use: object) -> None:
        self._executor, self._in_use = executor, in_use
        self.handle = handle
        self.stream: Any = None
        """The caller's stream object, which is held so that `handle` stays valid."""

    def wait(self) -> None:
        self._executor.driver.wait(
            Stream(self._executor.plan.devices[0].gpu, self.handle), self._executor.deadline_s
        )

    def wait_quietly(self) -> None:
        with contextlib.suppress(CtaflowError):
            self.wait()
