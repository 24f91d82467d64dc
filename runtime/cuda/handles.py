"""Plain records of the GPUs, streams, events and memory that the driver hands out. None needs CUDA."""

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ctaflow.sim.geometry import Span

BF16_BYTES = 2

Enqueue = Callable[[], None]
"""A function that puts prepared work on its stream, and returns without waiting for it."""


@dataclass(frozen=True, kw_only=True)
class GpuInfo:
    index: int
    name: str
    capability: tuple[int, int]
    sms: int
    memory_bytes: int
    l2_bytes: int
    uuid: str
    pci_address: str


class PeerInfo(NamedTuple):
    """What one GPU can do to another's memory."""

    access: bool
    atomics: bool


class Partition(NamedTuple):
    """A green context: some SMs of one GPU."""

    handle: int


class Stream(NamedTuple):
    gpu: int
    handle: int


@dataclass(frozen=True, eq=False)
class Event:
    """A CUDA event, which is destroyed with this object."""

    gpu: int
    handle: int


class LoadedKernel(NamedTuple):
    gpu: int
    handle: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class Memory:
    """An allocation, which is freed with this object. An address alone does not keep it alive."""

    gpu: int | None
    """The GPU that holds it, or None for pinned host memory. A rank gives its own for a peer's memory."""
    address: int
    size: int
    within: "Memory | None" = None
    """The larger allocation that this one is a part of, and keeps alive."""


class Descriptor:
    """A file descriptor, which is closed with this object. It can be sent to another process."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number)


class Shareable(NamedTuple):
    """What another process needs to map an allocation or a multicast object."""

    gpu: int | None
    size: int
    descriptor: Descriptor


class Flag(NamedTuple):
    """A 32-bit word that orders work between processes, and the value that is written or awaited."""

    address: int
    value: int


class Matrix(NamedTuple):
    """A row-major view, of BF16 values unless its `itemsize` says otherwise."""

    memory: Memory
    address: int
    rows: int
    columns: int
    pitch: int
    """The number of elements from the start of one row to the start of the next."""
    itemsize: int = BF16_BYTES

    @classmethod
    def over(cls, memory: Memory, rows: int, columns: int, itemsize: int = BF16_BYTES) -> "Matrix":
        return cls(memory, memory.address, rows, columns, columns, itemsize)

    def cut(self, rows: Span | None = None, columns: Span | None = None) -> "Matrix":
        rows = Span(0, self.rows) if rows is None else rows
        columns = Span(0, self.columns) if columns is None else columns
        address = self.address + (rows.start * self.pitch + columns.start) * self.itemsize
        return Matrix(self.memory, address, rows.size, columns.size, self.pitch, self.itemsize)
