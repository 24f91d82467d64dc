"""Checks what a caller gives a model for one request: its token ids, and any past."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda import tensors
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError


class Request(NamedTuple):
    ids: NDArray[Any]
    cached: int
    past: list[int]
    """The address of the past's array for each tensor of the KV cache, or zeros if there is no past."""
    like: Any
    """An array of the library whose stream and whose kind of array the caller expects."""
    keeps_alive: object = None


class RequestChecker:
    def __init__(self, driver: Driver, case: Case) -> None:
        graph = case.workload.graph
        self._driver, self._gpu, self._most_tokens = driver, case.placement[0].gpu, case.workload.tokens
        self._vocabulary = graph.output.width
        self.heads = [(each.width // each.parts[0].width, each.parts[0].width) for each in graph.cache]
        """The number of heads in each tensor of the KV cache, and their size."""

    def checked(self, ids: Any, past: Any) -> Request:
        request = Request(_checked_ids(ids, self._vocabulary), 0, [0] * len(self.heads), ids)
        if past is not None:
            arrays = _past_arrays(past, len(self.heads) // 2)
            cached, what = int(arrays[0].shape[1]), "a past's keys and values"
            found = [
                tensors.address_by_tokens(self._driver, what, array, self._gpu, (heads, cached, size))
                for array, (heads, size) in zip(arrays, self.heads, strict=True)
            ]
            # The past may still be written in its library's stream, so that stream is the one to use.
            request = Request(request.ids, cached, [address for address, _ in found], arrays[0], found)
        if (tokens := request.cached + len(request.ids)) > self._most_tokens:
            with_past = f", {request.cached:,} of them in the past," * bool(request.cached)
            raise InputError(
                f"{tokens:,} tokens{with_past} are more than the {self._most_tokens:,} that this model was "
                "prepared for; prepare it with the largest count that it will see"
            )
        return request


def kind_of_results(requests: Sequence[Request]) -> Any:
    """Returns an array of the library whose stream a batch takes: that of its pasts, or of its first ids."""
    pasts = [request.like for request in requests if request.keeps_alive]
    if len(set(map(type, pasts))) > 1:
        raise InputError("a batch's pasts must all be PyTorch's, or all CuPy's")
    return next(chain(pasts, (request.like for request in requests)), None)


def _past_arrays(past: Any, layers: int) -> list[Any]:
    """Returns a past's keys and values, layer by layer."""
    if getattr(past, "_fields", None) != ("logits", "keys", "values"):
        raise InputError(f"past must be a Prefill that a model returned, not a {type(past).__name__}")
    if (len(past.keys), len(past.values)) != (layers, layers):
        raise InputError(f"the past has {len(past.keys)} layers, and this model has {layers}")
    arrays = list(chain(*zip(past.keys, past.values, strict=True)))
    if np.ndim(arrays[0]) != 3:
        raise InputError(
            f"a past's keys have the shape (KV heads, tokens, head size), not {np.shape(arrays[0])}"
        )
    return arrays


def _checked_ids(ids: Any, vocabulary: int) -> NDArray[Any]:
    if isinstance(ids, str | Mapping):
        raise InputError('a model takes token ids, such as tokenizer(text)["input_ids"]')
    try:
        host = tensors.to_host(ids)
    except ValueError:
        raise InputError(
            "these ids are lists of unequal length; for more than one prompt, use batch"
        ) from None
    if host.shape[:-1] not in ((), (1,)) or not host.ndim or not host.size:
        raise InputError(
            f"the ids of one prompt must have the shape (tokens,) or (1, tokens), not {host.shape}. "
            "`batch` takes a list of prompts"
        )
    if host.dtype.kind not in "iu":
        raise InputError(f"ids must be integers, not {host.dtype}")
    if host.min() < 0 or host.max() >= vocabulary:
        outside = host[(host < 0) | (host >= vocabulary)]
        raise InputError(f"the id {outside[0]} is not in the model's vocabulary of 0 to {vocabulary - 1}")
    return host.ravel()
