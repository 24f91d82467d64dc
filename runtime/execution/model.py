"""A prepared model: token ids in, and the last token's logits and the KV cache out."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda import tensors
from ctaflow.runtime.cuda.handles import Stream
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.execution.loading import load_for_calls
from ctaflow.runtime.execution.pipeline import Pipeline, check_tokens
from ctaflow.runtime.weights.given import Array
from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.tensors import Tensor
from ctaflow.sim.inputs.files import PathLike
from ctaflow.sim.ops.regions import Region


class Prefill(NamedTuple):
    """A prefill's results, as BF16 arrays on the first GPU: PyTorch's if the ids were, or else CuPy's."""

    logits: Any
    """The last token's logits, with one for each entry of the vocabulary."""
    keys: tuple[Any, ...]
    values: tuple[Any, ...]
    """Each layer's KV cache, of shape (KV heads, tokens, head size). The keys have RoPE applied."""


def prepare_model(
    case: Case, weights: PathLike | Mapping[str, Array] | None = None, *, deadline_s: float | None = None
) -> "Model":
    """Loads a case of the scope `model` onto this machine's GPUs, for prompts of up to its `tokens`.

    `weights` is a folder of safetensors, or a state dict with transformers' names. Without any,
    they are random. The planner fills in any setting that is unset. `deadline_s` is as for `prepare`.
    """
    if case.workload.scope != "model":
        raise InputError(
            f'prepare_model needs load_model(..., scope="model"); for {case.workload.scope}, use prepare'
        )
    return Model(*load_for_calls(case, weights, deadline_s=deadline_s))


class Model:
    """A model on its GPUs, which `prepare_model` makes. Call it with a prompt's ids, from one thread."""

    def __init__(self, case: Case, executor: Executor) -> None:
        self.case = case
        """The case that was loaded, with every setting that its strategy uses filled in."""
        self._executor, self._pipeline = executor, Pipeline(case, executor)
        self._driver, self._gpu = executor.driver, executor.plan.devices[0].gpu

    def __repr__(self) -> str:
        return repr(self._pipeline).replace("Pipeline", "Model", 1)

    def __call__(self, ids: Any) -> Prefill:
        """Runs one prompt, and returns once it has ended. The first call at a new length takes longer.

        `ids` is a list, an array or a tensor, of shape (tokens,) or (1, tokens). A stall raises StallError.
        """
        plan, graph, host = self._executor.plan, self.case.workload.graph, self._checked(ids)
        tokens, stream = len(host), tensors.current_stream(self._driver, self._gpu, ids)
        check_tokens(self.case, tokens)
        self._executor.write_ids(host)
        self._pipeline.launch(tokens, stream=stream)
        self._pipeline.synchronize()
        copying = Stream(self._gpu, tensors.handle_of(stream))

        def gathered(tensor: Tensor, regions: Iterable[Region]) -> Any:
            rows = Span(tokens - 1 if tensor.last_row else 0, tokens)
            array = tensors.empty(self._driver, self._gpu, (rows.size, tensor.width), like=ids)
            whole = tensors.as_matrix(self._driver, tensor.name, array, self._gpu, tensor.width)
            self._executor.buffers.gather(copying, whole, regions, rows, tensor.columns, tokens)
            return array

        cache = [
            gathered(tensor, (region for region in plan.cache if region.buffer.tensor == tensor.name))
            .reshape(tokens, -1, tensor.parts[0].width)
            .swapaxes(0, 1)
            for tensor in graph.cache
        ]
        logits = gathered(graph.output, plan.outputs)[0]
        self._driver.wait(copying)  # The next call overwrites what these copies read.
        return Prefill(logits, tuple(cache[::2]), tuple(cache[1::2]))

    def _checked(self, ids: Any) -> NDArray[Any]:
        if isinstance(ids, str | Mapping):
            raise InputError('a model takes token ids, such as tokenizer(text)["input_ids"]')
        try:
            host = tensors.to_host(ids)
        except ValueError:
            raise InputError(
                "a model takes one prompt at a time, and these ids are lists of unequal length"
            ) from None
        if host.shape[:-1] not in ((), (1,)) or not host.ndim or not host.size:
            raise InputError(
                f"ids must have the shape (tokens,) or (1, tokens), for one prompt, not {host.shape}"
            )
        if not np.issubdtype(host.dtype, np.integer):
            raise InputError(f"ids must be integers, not {host.dtype}")
        vocabulary = self.case.workload.graph.output.width
        if (outside := host[(host < 0) | (host >= vocabulary)]).size:
            raise InputError(f"the id {outside[0]} is not in the model's vocabulary of 0 to {vocabulary - 1}")
        return host.ravel()
