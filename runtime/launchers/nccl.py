"""In-place collectives between GPUs by NCCL, with one thread driving every rank.

Only the case of one rank has been run on hardware.
"""

import functools
import os
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Enqueue, Matrix, Stream
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.operations import CollectiveKind

_BFLOAT16, _SUM, _ROOT = 9, 0, 0

_Call = tuple[str, tuple[object, ...]]


def collective(
    driver: Driver, kind: CollectiveKind, streams: Sequence[Stream], ranks: Sequence[Matrix]
) -> Enqueue:
    """One launch for all ranks. To scatter or gather, their rows must divide evenly among them."""
    if len(ranks) > 1 and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        # The host would block in the first rank's launch, where no deadline reaches it.
        raise HardwareError(
            "with CUDA_LAUNCH_BLOCKING=1, NCCL's first rank would wait for ever for the others, which the "
            "same thread launches. Unset it, or use --strategy pipeline or microbatch"
        )
    library = driver.library("nccl")
    communicators = _communicators(driver, tuple(stream.gpu for stream in streams))
    calls: list[Callable[[], int]] = []
    for rank, (stream, matrix) in enumerate(zip(streams, ranks, strict=True)):
        name, arguments = _call(kind, matrix, rank, len(ranks))
        place = communicators[rank], c_void_p(stream.handle)
        calls.append(functools.partial(getattr(library, name), *arguments, *place))

    def enqueue() -> None:
        if not communicators:
            raise HardwareError("NCCL was aborted after a stall or an error; prepare the case again")
        try:
            _as_group(library, kind, calls)
        except HardwareError:
            driver.rescue()  # An error is fatal to the communicators, and some ranks may have started.
            raise

    return enqueue


def version(library: Any) -> str:
    code = c_int()
    _check(library, "ncclGetVersion", library.ncclGetVersion(byref(code)))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def _as_group(library: Any, kind: CollectiveKind, calls: Sequence[Callable[[], int]]) -> None:
    """Outside a group, the first rank's call could wait for a second that this thread has yet to make."""
    _check(library, "ncclGroupStart", library.ncclGroupStart())
    try:
        for call in calls:
            _check(library, f"NCCL's {kind}", call())
    finally:
        status = library.ncclGroupEnd()
    _check(library, "ncclGroupEnd", status)


def _call(kind: CollectiveKind, matrix: Matrix, rank: int, ranks: int) -> _Call:
    """NCCL's function, and its arguments up to the communicator."""
    count = matrix.rows * matrix.columns
    whole, share = c_void_p(matrix.address), c_void_p(matrix.address + rank * (count // ranks) * BF16_BYTES)
    whole_count, share_count = c_size_t(count), c_size_t(count // ranks)
    calls: dict[CollectiveKind, _Call] = {
        "all_reduce": ("ncclAllReduce", (whole, whole, whole_count, _BFLOAT16, _SUM)),
        "all_gather": ("ncclAllGather", (share, whole, share_count, _BFLOAT16)),
        "reduce_scatter": ("ncclReduceScatter", (whole, share, share_count, _BFLOAT16, _SUM)),
        "broadcast": ("ncclBroadcast", (whole, whole, whole_count, _BFLOAT16, _ROOT)),
        "reduce": ("ncclReduce", (whole, whole, whole_count, _BFLOAT16, _SUM, _ROOT)),
    }
    return calls[kind]


@functools.cache
def _communicators(driver: Driver, gpus: tuple[int, ...]) -> list[c_void_p]:
    """They take seconds to make, so they last as long as the process, unless an abort empties the list."""
    handles = (c_void_p * len(gpus))()
    library = driver.library("nccl")
    status = library.ncclCommInitAll(handles, len(gpus), (c_int * len(gpus))(*gpus))
    _check(library, "ncclCommInitAll", status)
    communicators = [c_void_p(handle) for handle in handles]

    def abort() -> None:
        """NCCL's kernels wait for their peers for ever, and freeing any memory would wait for them."""
        _communicators.cache_clear()
        library.ncclGroupStart()
        while communicators:
            library.ncclCommAbort(communicators.pop())
        library.ncclGroupEnd()

    driver.rescues.append(abort)
    return communicators


def _check(library: Any, name: str, status: int) -> None:
    if status:
        describe = library.ncclGetErrorString
        describe.restype = c_char_p
        raise HardwareError(f"{name} failed: {describe(status).decode()}. NCCL_DEBUG=WARN shows the cause")
