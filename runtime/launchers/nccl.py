"""Launches a rank's part of NCCL's in-place collectives."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.ranks.world import World
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.ops.collective import CollectiveKind

_TYPES = {1: "Uint8", 2: "Bfloat16", 4: "Float32"}
"""NCCL's type for each item size. Only BF16 is ever summed, so FP8 can travel as bytes."""


class Nccl:
    """Holds a rank's communicators. They take seconds to make, so all cases of a World share them."""

    def __init__(self, world: World) -> None:
        self._world, self._driver, self._library = world, world.driver, world.driver.library("nccl")
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._registered: weakref.WeakKeyDictionary[Memory, set[tuple[int, ...]]] = (
            weakref.WeakKeyDictionary()
        )

    def connect(self, collectives: Iterable[tuple[CollectiveKind, Sequence[int]]]) -> None:
        """Makes the communicators for collectives on these devices. All ranks call it with the same ones."""
        library, rank = self._library, self._world.rank
        for team in dict.fromkeys(_team(*each) for each in collectives):
            if team in self._communicators:
                continue
            with self._driver.on(self._world.gpu), self._naming("start"):
                keys = self._world.gather(bytes(library.get_unique_id()) if rank == team[0] else b"")
                key = library.UniqueId.from_buffer(keys[team[0]])
                is_member = rank in team
                self._communicators[team] = is_member and library.comm_init_rank(
                    len(team), key, team.index(rank)
                )

    def collective(
        self, kind: CollectiveKind, devices: Sequence[int], stream: Stream, own: Matrix
    ) -> Enqueue:
        """Prepares this rank's call. The first device is the root, and device i has share i of the rows.

        To scatter or gather, the rows must divide evenly among the devices.
        """
        library, team = self._library, _team(kind, devices)
        if own.memory.within:
            self._register(team, own.memory.within)
        whole, count, root = own.address, int(own.rows * own.columns), team.index(devices[0])
        share = whole + team.index(self._world.rank) * (count // len(team)) * own.itemsize
        dtype, add = getattr(library.DataType, _TYPES[own.itemsize]), library.RedOp.Sum
        arguments = {
            "all_reduce": (whole, whole, count, dtype, add),
            "all_gather": (share, whole, count // len(team), dtype),
            "reduce_scatter": (whole, share, count // len(team), dtype, add),
            "broadcast": (whole, whole, count, dtype, root),
            "reduce": (whole, whole, count, dtype, add, root),
        }[kind]
        call = functools.partial(getattr(library, kind), *arguments, self._communicators[team], stream.handle)
        return self._driver.bind(stream.gpu, self._call, kind, call)

    def _call(self, name: str, call: Callable[[], object]) -> None:
        with self._naming(name):
            call()

    def _register(self, team: tuple[int, ...], memory: Memory) -> None:
        """Registers a shared allocation, so that NCCL can have the switch sum and multicast it in place."""
        if memory.gpu is None or team in (teams := self._registered.setdefault(memory, set())):
            return
        library, communicator = self._library, self._communicators[team]
        with self._driver.on(self._world.gpu), self._naming("comm_register"):
            handle = library.comm_register(communicator, memory.address, int(memory.size))
        teams.add(team)
        # Finalizers run latest first, so this one comes before the memory is freed.
        deregister = self._driver.bind(self._world.gpu, library.comm_deregister, communicator, handle)
        weakref.finalize(memory, deregister).atexit = False

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except self._library.NCCLError as error:
            raise HardwareError(f"NCCL's {name} failed: {error}. NCCL_DEBUG=WARN shows the cause") from error


def _team(kind: CollectiveKind, devices: Sequence[int]) -> tuple[int, ...]:
    """Returns a communicator's devices. Their order only matters where it says who has which share."""
    return tuple(devices if kind in ("all_gather", "reduce_scatter") else sorted(devices))


def version(library: Any) -> str:
    code = library.get_version()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"
