"""The prefixes that requests share, and the cache in which a replica keeps them.

A trace names each block of a prompt. Blocks that always occur together are merged into one *run*, like the
nodes of a radix tree, so that a cache handles a few runs for each request and not hundreds of blocks.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, count, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np


class Run(NamedTuple):
    name: int
    tokens: int


Prefix: TypeAlias = tuple[Run, ...]
"""A prompt's runs, in order."""


def as_prefixes(prompts: Sequence[Sequence[Hashable]], block_tokens: int) -> list[Prefix]:
    """Merges the blocks of each prompt, given by their names, into runs."""
    numbers: dict[Hashable, int] = {}
    names = chain.from_iterable(chain(prompt, [None]) for prompt in prompts)  # None ends a prompt.
    blocks = np.fromiter(map(numbers.setdefault, chain([None], names), count()), np.int64)
    before, after = blocks[:-1], blocks[1:]
    # A block continues a run if it always follows the same block, and no other ever follows that one.
    joins = _always_beside(after, before) & _always_beside(before, after) & (before > 0) & (after > 0)
    starts = np.flatnonzero(~joins)
    runs = list(
        map(Run, after[starts].tolist(), (np.diff(starts, append=len(after)) * block_tokens).tolist())
    )
    ends = np.flatnonzero(after[starts] == 0).tolist()
    return [tuple(runs[end + 1 : next_end]) for end, next_end in pairwise([-1, *ends])]


def _always_beside(blocks: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Returns, for each occurrence of a block, whether that block has the same neighbour everywhere."""
    any_neighbour = np.zeros(blocks.max() + 1, np.int64)
    any_neighbour[blocks] = neighbours
    return ~np.isin(blocks, blocks[any_neighbour[blocks] != neighbours], kind="table")


class PrefixCache:
    """Holds the prefixes of earlier requests in so many tokens of memory, and evicts the least recently
    used.
    """

    def __init__(self, room_tokens: float = math.inf) -> None:
        self._room_tokens = self._free_tokens = room_tokens
        self._runs: OrderedDict[int, int] = OrderedDict()
        self.has_evicted = False

    @property
    def is_empty(self) -> bool:
        return not self._runs

    def match(self, prefix: Iterable[Run]) -> int:
        """Returns the tokens in the leading runs of a prompt that the cache holds."""
        held = 0
        for name, tokens in prefix:
            if name not in self._runs:
                break
            held += tokens
        return held

    def store(self, prefix: Prefix) -> None:
        runs = self._runs
        for name, tokens in reversed(
            prefix
        ):  # A prompt's end is of no use without its start, so it goes first.
            if name in runs:
                runs.move_to_end(name)
            else:
                runs[name] = tokens
                self._free_tokens -= tokens
        while self._free_tokens < 0:
            self._free_tokens += runs.popitem(last=False)[1]
            self.has_evicted = True

    def clear(self) -> None:
        self._runs.clear()
        self._free_tokens, self.has_evicted = self._room_tokens, False
