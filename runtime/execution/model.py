"""A prepared model: token ids in, and the last token's logits and the KV cache out."""

import functools
import math
from collections.abc import Mapping, Sequence, Sized
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda import tensors
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Stream
from ctaflow.runtime.execution.calls import Calls
from ctaflow.runtime.execution.kv_cache import CacheCopies
from ctaflow.runtime.execution.loading import Loading, planned_for_calls
from ctaflow.runtime.execution.packer import Extent, Packer
from ctaflow.runtime.execution.pipeline import described
from ctaflow.runtime.execution.requests import Request, RequestChecker, kind_of_results
from ctaflow.runtime.execution.step_sizes import for_any_step
from ctaflow.runtime.execution.steps import Steps
from ctaflow.runtime.launchers.packing import Packing
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.weights.given import Array
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.inputs.files import PathLike
from ctaflow.sim.plan.plan import Plan


class Prefill(NamedTuple):
    """A prefill's results, as BF16 arrays on the first GPU: PyTorch's if the ids were, or else CuPy's."""

    logits: Any
    """The last token's logits, with one for each entry of the vocabulary."""
    keys: tuple[Any, ...]
    values: tuple[Any, ...]
    """Each layer's KV cache, of shape (KV heads, tokens, head size). The keys have RoPE applied."""


def prepare_model(
    case: Case,
    weights: PathLike | Mapping[str, Array] | None = None,
    *,
    deadline_s: float | None = None,
    processes: bool = False,
) -> "Model":
    """Loads a case of the scope `model` onto this machine's GPUs, for prompts of up to its `tokens`.

    `weights` is a folder of safetensors, or a state dict with transformers' names. Without any, they are
    random. The planner gives each setting that is unset its best value for each size of step.
    `deadline_s` and `processes` are as for `prepare`.
    """
    if case.workload.scope != "model":
        raise InputError(
            f'prepare_model needs load_model(..., scope="model"); for {case.workload.scope}, use prepare'
        )
    options = StageOptions(deadline_s=deadline_s)
    return Model(planned_for_calls(get_driver(), case, weights, options, processes=processes), case.settings)


class Model:
    """A model on its GPUs, which `prepare_model` makes. Call it with a prompt's ids, from one thread."""

    def __init__(self, loading: Loading, given: Settings) -> None:
        self.case = case = loading.case
        """The case that was loaded, with the settings that the planner gave its own size."""
        all_tokens = case.workload.batch.all_tokens
        loading = for_any_step(loading, given, rows=all_tokens, past_rows=all_tokens)
        plans, limits = loading.job.plans, loading.job.limits
        assert limits
        self._calls = calls = Calls(loading, functools.partial(Steps, sizes=limits.sizes))
        self._driver, self._gpu, self._slots = calls.driver, calls.gpu, limits.requests
        self._packer, self._checker = Packer(case, limits), RequestChecker(calls.driver, case)
        self._unfinished: Any = None
        """The caller's stream, while a step may be running in it."""
        self._logits = case.workload.graph.output
        self._of_size: dict[int, tuple[Plan, CacheCopies]] = {}
        for plan, sizes in zip(plans, limits.sizes, strict=True):
            self._of_size |= dict.fromkeys(
                sizes, (plan, CacheCopies(calls.driver, plan, calls.buffers, self._slots))
            )
        home = home_stream(calls.driver, calls.gpu).handle
        for own in limits.sizes:  # Libraries load kernels and open connections at their first use.
            for size in dict.fromkeys((own[0], own[-1])):
                self._start(home, Packing.of(Batch(1))._replace(rows=size), np.zeros(size, np.int32))
                calls.wait(home)
        self([0], past=self([0]) if limits.past_rows and case.workload.tokens > 1 else None)
        self.batch([[0]] * min(all_tokens, 2))

    def __repr__(self) -> str:
        return described("Model", self.case)

    def __call__(self, ids: Any, *, past: Prefill | None = None) -> Prefill:
        """Runs one prompt, and returns once it has ended. A stall raises StallError.

        `ids` is a list, an array or a tensor, of shape (tokens,) or (1, tokens). With `past`, they follow the
        tokens of that earlier result, and the new result's cache holds both.
        """
        return self.batch([ids], pasts=[past])[0]

    def batch(
        self, prompts: Sequence[Any], *, pasts: Sequence[Prefill | None] | None = None
    ) -> list[Prefill]:
        """Runs prompts of any lengths together, and returns a result for each.

        `pasts` has an earlier result or None for each. They take one step if they fit in the case's
        `tokens` times its `requests`, and otherwise several.
        """
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Sized):
            raise InputError('a batch is a list of prompts\' ids, such as tokenizer(texts)["input_ids"]')
        pasts = [None] * len(prompts) if pasts is None else pasts
        if isinstance(pasts, Prefill) or not isinstance(pasts, Sized) or len(pasts) != len(prompts):
            raise InputError(
                f"pasts must be a list with a Prefill or None for each of the {len(prompts)} prompts"
            )
        if self._unfinished is not None:  # Ctrl-C has cut the last call short, and its step may still run.
            self._wait(self._unfinished)
        with collection_paused():
            requests, results = list(map(self._checker.checked, prompts, pasts)), dict[int, Prefill]()
            like = kind_of_results(requests)
            for numbers, packing in self._packer.steps(
                [Extent(len(each.ids), each.cached) for each in requests]
            ):
                results |= dict(
                    zip(numbers, self._step([requests[n] for n in numbers], packing, like), strict=True)
                )
        return [results[number] for number in range(len(requests))]

    def _step(self, requests: Sequence[Request], packing: Packing, like: Any) -> list[Prefill]:
        driver, self._unfinished = self._driver, tensors.current_stream(self._driver, self._gpu, like)
        stream = Stream(self._gpu, tensors.handle_of(self._unfinished))
        (plan, copies), ids = self._of_size[packing.rows], np.zeros(packing.rows, np.int32)
        for request, start in zip(requests, packing.starts, strict=True):
            ids[start : start + len(request.ids)] = request.ids
        pasts = np.array([request.past for request in requests])
        if any(request.cached for request in requests):
            copies.copy_in(stream, packing, pasts)
        try:
            self._start(stream.handle, packing, ids)
            # The results are allocated while the GPUs work.
            logits = tensors.empty(driver, self._gpu, (len(requests), self._logits.width), like=like)
            caches = [self._empty_cache(each.cached + len(each.ids), like) for each in requests]
            copies.copy_out(stream, packing, pasts, np.array([addresses for addresses, _ in caches]))
            rows = Span(0, len(requests)).shifted(packing.rows - self._slots)
            whole = tensors.as_matrix(driver, "the logits", logits, self._gpu, self._logits.width)
            self._calls.buffers.gather(stream, whole, plan.outputs, rows, self._logits.columns, packing.rows)
            return [
                Prefill(own, arrays[::2], arrays[1::2])
                for own, (_, arrays) in zip(logits, caches, strict=True)
            ]
        finally:
            self._wait(self._unfinished)

    def _wait(self, stream: Any) -> None:
        self._calls.wait(tensors.handle_of(stream))
        self._unfinished = None

    def _start(self, handle: int, packing: Packing, ids: NDArray[np.int32]) -> None:
        self._calls.starter(Steps.starter, packing, ids)(handle)

    def _empty_cache(self, tokens: int, like: Any) -> tuple[list[int], tuple[Any, ...]]:
        """Allocates one request's whole KV cache at once, and returns each tensor's address and its view."""
        heads = self._checker.heads
        *starts, size = accumulate((tokens * count * width for count, width in heads), initial=0)
        flat, views = tensors.empty(self._driver, self._gpu, (size,), like=like), list[Any]()
        for shape, alike in groupby(heads):  # One reshape for all layers saves most of the host's time here.
            stacked = (len(list(alike)), tokens, *shape)
            views.extend(flat[starts[len(views)] :][: math.prod(stacked)].reshape(stacked).swapaxes(1, 2))
        first = tensors.address_of(flat)
        return [first + BF16_BYTES * start for start in starts], tuple(views)
