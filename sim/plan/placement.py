"""What a strategy decides: which shards of which nodes go on which devices, and what runs together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ctaflow.sim.geometry import ALL_ROWS, Share, Span
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import Axis
from ctaflow.sim.ops.tiled import Tiling

Transport = Literal["copy", "direct", "collective", "rooted", "async", "all_to_all"]
"""How a library's kernels get their inputs: by copy engine, by stores of the kernel before them where those
can do it, by NCCL where it fits, by NCCL chunk by chunk from and to the owner of the rows, or with partial
sums too by a copy for each share of rows. `all_to_all` takes rows to their experts and back.
Tiles always go straight to their readers."""


class Shard(NamedTuple):
    """A device, and its part of some nodes or of a tensor. With no cuts it is a replica."""

    device: int
    share: Share = ALL_ROWS
    cuts: tuple[tuple[Axis, Span], ...] = ()
    sms: int | None = None
    stream: str | None = None
    """With `sms`, for a tiled stage that runs beside others on its device."""


def whole(devices: Iterable[int]) -> tuple[Shard, ...]:
    return tuple(Shard(device) for device in devices)


def by_rows(devices: Iterable[int]) -> tuple[Shard, ...]:
    ranks = tuple(devices)
    return tuple(Shard(device, Share(rank, len(ranks))) for rank, device in enumerate(ranks))


@dataclass(frozen=True)
class Placed:
    """Consecutive nodes that have the same shards, and so may be fused."""

    nodes: tuple[Node, ...]
    shards: tuple[Shard, ...] = ()
    """If there are none, the nodes run wherever their first input lies."""
    tiling: Tiling | None = None
    """None for the vendor's libraries."""
    stream: str = "main"
    with_sum: bool = False
    """Whether the all-reduce before them computes them too."""
    result: tuple[Shard, ...] = ()
    """Where `io` wants its result."""


@dataclass(frozen=True)
class Section:
    """Nodes that work at the same time: tile by tile, or chunk by chunk."""

    placed: tuple[Placed, ...]
    chunk_rows: int | None = None
    transport: Transport = "copy"
    takes_input: bool = False
    """Whether it fetches its first input from where `io` put it."""


class Placement(NamedTuple):
    inputs: tuple[Shard, ...]
    """Where the Graph's input lies."""
    sections: tuple[Section, ...]
