"""One process's view of a case's devices: which of them it drives, and how it reaches the others."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Memory, Shareable
from ctaflow.sim.hardware.device import Device

T = TypeVar("T")
Progress = Callable[[int, int], None]

_ALIGNMENT = 1024


class Need(NamedTuple):
    """Memory that every process of a World must be able to reach."""

    device: int | None
    """The device that holds it, or None for pinned host memory."""
    size: int
    block: Hashable = None
    """On each device, needs with equal keys share one allocation, in their order."""


class World:
    """The World of a process that drives all the devices itself, as it does with one GPU.

    In a World of ranks, all must call `gather` and `allocate` together, and in the same order.
    """

    rank: int | None = None
    """The one device that this process drives, if it is a rank."""

    def __init__(self, driver: Driver, devices: Sequence[Device], progress: Progress | None = None) -> None:
        self.driver, self.devices, self._progress = driver, tuple(devices), progress
        self._services: dict[object, object] = {}

    @property
    def gpu(self) -> int:
        """The GPU on which this process launches."""
        return self.devices[self.rank or 0].gpu

    def drives(self, device: int) -> bool:
        return self.rank in (None, device)

    def gather(self, value: T) -> list[T]:
        """Waits for every rank to call it, and returns their values in the ranks' order."""
        return [value]

    def allocate(self, needs: Sequence[Need]) -> list[Memory]:
        """Returns uninitialised memory for each need."""
        allocate, allocate_host = self.driver.allocate, self.driver.allocate_host
        return [allocate_host(n.size) if n.device is None else allocate(self.gpu, n.size) for n in needs]

    def progress(self, done: int = 0, total: int = 0) -> None:
        """Says that long work goes on, and how far a load has come. A rank that is long silent has hung."""
        if self._progress and total:
            self._progress(done, total)

    def without(self, kind: type) -> "World":
        """Returns a copy of the World that makes its own instance of one service, and shares the others."""
        other = copy.copy(self)
        other._services = {key: service for key, service in self._services.items() if key is not kind}
        return other

    def service(self, kind: Callable[["World"], T]) -> T:
        """Returns the World's one instance of a class, which all its cases share."""
        if kind not in self._services:
            self._services[kind] = kind(self)
        return cast(T, self._services[kind])


class SharedWorld(World, ABC):
    """A World with a process for each device. Its members are the ranks, and the caller, which has none."""

    @abstractmethod
    def gather(self, value: T) -> list[T]: ...

    def drives(self, device: int) -> bool:
        return self.rank == device

    def allocate(self, needs: Sequence[Need]) -> list[Memory]:
        sizes: dict[tuple[int | None, Hashable], int] = {}
        offsets = []
        for device, size, block in needs:
            offsets.append(offset := sizes.get((device, block), 0))
            sizes[device, block] = offset + size + -size % _ALIGNMENT
        blocks: dict[tuple[int | None, Hashable], Memory] = {}
        for block in dict.fromkeys(need.block for need in needs):
            own = {device: size for (device, key), size in sizes.items() if key == block}
            blocks |= {(device, block): memory for device, memory in self._share(own).items()}
        wholes = (blocks[need.device, need.block] for need in needs)
        return [
            Memory(whole.gpu, whole.address + offset, need.size, whole)
            for need, whole, offset in zip(needs, wholes, offsets, strict=True)
        ]

    def _share(self, sizes: dict[int | None, int]) -> dict[int | None, Memory]:
        """Allocates a block on each of these devices, and maps them all. Rank 0 makes the host's."""
        blocks: dict[int | None, Memory] = {}
        handles: dict[int | None, Shareable] = {}
        for device, size in sizes.items():
            if self.drives(device or 0):
                gpu = None if device is None else self.gpu
                blocks[device], handles[device] = self.driver.allocate_shared(gpu, max(size, 1))
        for theirs in self.gather(handles):
            for device in theirs.keys() - blocks.keys():
                blocks[device] = self.driver.map_shared(theirs[device], for_owner=self.rank is None)
        return blocks
