"""Launches NCCL's in-place collectives between GPUs, with one thread driving every rank.

Only the case of one rank has been run on hardware.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.ops.collective import CollectiveKind

_ROOT = 0
_TYPES = {1: "Uint8", 2: "Bfloat16", 4: "Float32"}
"""NCCL's type for each item size. Only BF16 is ever summed, so FP8 can travel as bytes."""
_registered: weakref.WeakKeyDictionary[Memory, set[int]] = weakref.WeakKeyDictionary()
"""The ids of the communicators with which each of NCCL's allocations has been registered."""


def allocate(driver: Driver, gpu: int, size: int) -> Memory:
    """Allocates memory that NVSwitch can reduce and multicast in place, once it is registered."""
    library = driver.library("nccl")
    try:
        with driver.on(gpu):
            memory = Memory(gpu, int(library.mem_alloc(int(size))), size)
    except library.NCCLError as error:
        raise _failure(f"allocation of {size / 1e9:.2f} GB", error) from error
    weakref.finalize(
        memory, driver.bind(gpu, _quietly, library, library.mem_free, memory.address)
    ).atexit = False
    _registered[memory] = set()
    return memory


def collective(
    driver: Driver, kind: CollectiveKind, streams: Sequence[Stream], ranks: Sequence[Matrix]
) -> Enqueue:
    """Prepares a collective for all ranks. To scatter or gather, the rows must divide evenly among them."""
    if len(ranks) > 1 and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        # The host would block in the first rank's launch, where no deadline reaches it.
        raise HardwareError(
            "with CUDA_LAUNCH_BLOCKING=1, NCCL's first rank would wait for ever for the others, which the "
            "same thread launches. Unset it, or use --strategy pipeline or microbatch"
        )
    library = driver.library("nccl")
    communicators = _communicators(driver, tuple(stream.gpu for stream in streams))
    for rank, matrix in enumerate(ranks):
        _register(library, communicators, rank, matrix.memory)
    function = getattr(library, kind)  # The kinds have NCCL's names.
    calls = [
        functools.partial(function, *_arguments(library, kind, matrix, rank, len(ranks)), own, stream.handle)
        for rank, (own, stream, matrix) in enumerate(zip(communicators, streams, ranks, strict=True))
    ]

    def enqueue() -> None:
        if not communicators:
            raise HardwareError("NCCL was aborted after a stall or an error; prepare the case again")
        try:
            _as_group(library, calls)
        except library.NCCLError as error:
            driver.rescue()  # An error is fatal to the communicators, and some ranks may have started.
            raise _failure(kind, error) from error

    return enqueue


def version(library: Any) -> str:
    code = library.get_version()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def _register(library: Any, communicators: list[Any], rank: int, memory: Memory) -> None:
    own, known = communicators[rank], _registered.get(memory)
    if known is None or id(own) in known:
        return
    try:
        handle = library.comm_register(own, memory.address, int(memory.size))
    except library.NCCLError as error:
        raise _failure("comm_register", error) from error
    known.add(id(own))

    def deregister() -> None:
        if communicators:  # After an abort there is nothing left to deregister.
            _quietly(library, library.comm_deregister, own, handle)

    # Finalizers run latest first, so this one comes before the memory is freed.
    weakref.finalize(memory, deregister).atexit = False


def _quietly(library: Any, function: Callable[..., object], *arguments: object) -> None:
    """Calls a function that frees something, and ignores its error. After a fault every call fails."""
    with contextlib.suppress(library.NCCLError):
        function(*arguments)


def _as_group(library: Any, calls: Sequence[Callable[[], object]]) -> None:
    """Makes the calls in one NCCL group. Otherwise the first rank's could block, waiting for the second's."""
    library.group_start()
    try:
        for call in calls:
            call()
    finally:
        library.group_end()


def _arguments(library: Any, kind: CollectiveKind, matrix: Matrix, rank: int, ranks: int) -> tuple[int, ...]:
    """Returns one rank's arguments for NCCL's function, up to the communicator and the stream."""
    whole, count = matrix.address, matrix.rows * matrix.columns
    share = whole + rank * (count // ranks) * matrix.itemsize
    dtype, add = getattr(library.DataType, _TYPES[matrix.itemsize]), library.RedOp.Sum
    return {
        "all_reduce": (whole, whole, count, dtype, add),
        "all_gather": (share, whole, count // ranks, dtype),
        "reduce_scatter": (whole, share, count // ranks, dtype, add),
        "broadcast": (whole, whole, count, dtype, _ROOT),
        "reduce": (whole, whole, count, dtype, add, _ROOT),
    }[kind]


@functools.cache
def _communicators(driver: Driver, gpus: tuple[int, ...]) -> list[Any]:
    """Returns a communicator for each GPU. They take seconds to make, so they are kept until an abort."""
    library = driver.library("nccl")
    try:
        communicators = list(library.comm_init_all(len(gpus), list(gpus)))
    except library.NCCLError as error:
        raise _failure("comm_init_all", error) from error

    def abort_rank() -> None:
        _quietly(library, library.comm_abort, communicators.pop())

    def abort() -> None:
        """NCCL's kernels wait for their peers for ever, and freeing any memory would wait for them."""
        _communicators.cache_clear()
        _quietly(library, _as_group, library, [abort_rank] * len(communicators))

    driver.rescues.append(abort)
    return communicators


def _failure(name: str, error: Exception) -> HardwareError:
    return HardwareError(f"NCCL's {name} failed: {error}. NCCL_DEBUG=WARN shows the cause")
