"""Writes and reads a Trace in Chrome's trace format, which Perfetto opens.

Each device is a process, and each SM and link is a track. A slice's `args` hold its whole record, so a file
reads back exactly as it was written.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from ctaflow.sim.arrays import Floats, Ints
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.inputs.files import PathLike, as_path, write_atomically
from ctaflow.sim.plan.trace import CTA, LAUNCH, TRANSFER, Trace

VERSION = 1
_DTYPES = {"launch": LAUNCH, "transfer": TRANSFER, "cta": CTA}


class _Header(msgspec.Struct):
    origin: Literal["simulated", "measured"]
    devices: tuple[Device, ...]
    operations: tuple[str, ...]
    version: int = VERSION


class _Event(msgspec.Struct, omit_defaults=True, gc=False):
    ph: str
    name: str
    pid: int
    tid: int
    args: dict[str, Any]
    cat: str = ""
    ts: float | None = None
    dur: float | None = None


class _Envelope(msgspec.Struct, rename="camel"):
    other_data: dict[str, Any]
    trace_events: msgspec.Raw


def device_name(trace: Trace, device: int) -> str:
    return f"{'Partition' if trace.devices[device].partition else 'GPU'} {device}"


def write_trace(trace: Trace, path: PathLike) -> None:
    """Writes a trace to a file that ui.perfetto.dev and chrome://tracing open."""
    encode = msgspec.json.Encoder().encode
    header = _Header(trace.origin, trace.devices, trace.operations)
    file = bytearray(b'{"otherData":%b,\n"displayTimeUnit":"ns",\n"traceEvents":[' % encode(header))
    for index, event in enumerate(_events(trace)):
        file += (b",\n" if index else b"\n") + encode(event)
    write_atomically(path, bytes(file + b"\n]}\n"))


def read_trace(path: PathLike) -> Trace:
    """Returns the Trace that `write_trace` wrote to `path`."""
    try:
        envelope = msgspec.json.decode(as_path(path).read_bytes(), type=_Envelope)
        if (version := envelope.other_data.get("version", VERSION)) > VERSION:
            raise InputError(f"{path} is a trace of version {version}, past {VERSION}. Upgrade ctaflow")
        header = msgspec.convert(envelope.other_data, _Header)
        events = msgspec.json.decode(envelope.trace_events, type=list[_Event])
        return Trace(
            origin=header.origin,
            devices=header.devices,
            operations=header.operations,
            ctas=_records(events, "cta"),
            launches=_records(events, "launch"),
            transfers=_records(events, "transfer"),
        )
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a trace that ctaflow wrote: {error}") from None


def _records(events: list[_Event], category: str) -> NDArray[np.void]:
    dtype = _DTYPES[category]
    rows = [
        # JSON has no NaN, so a time that wasn't recorded is stored as null.
        tuple(math.nan if event.args[name] is None else event.args[name] for name in dtype.names or ())
        for event in events
        if event.cat == category
    ]
    return np.array(rows, dtype)


def _events(trace: Trace) -> Iterator[_Event]:
    for device in range(len(trace.devices)):
        yield _Event("M", "process_name", device + 1, 0, {"name": device_name(trace, device)})
    track_ids = itertools.count(len(trace.devices) + 1)
    launches, transfers, ctas = trace.launches, trace.transfers, trace.ctas
    for category, records, devices, places in (
        ("launch", launches, launches["device"], np.zeros_like(launches["device"])),
        ("transfer", transfers, transfers["source"], transfers["target"]),
        ("cta", ctas, ctas["device"], ctas["sm"]),
    ):
        start_ns, end_ns = (np.rint(records[name] * 1000) for name in ("start_us", "end_us"))
        held_ns = np.maximum(end_ns, start_ns + 1)  # A slice of no length needs a lane too.
        tracks = np.zeros(len(records), np.int64)
        for members in _groups(devices, places):
            device, place = int(devices[members[0]]), int(places[members[0]])
            # A viewer drops slices that overlap on one track, so those spill over to further tracks.
            lanes = pack_lanes(start_ns[members], held_ns[members])
            for lane in range(lanes.max() + 1):
                tracks[members[lanes == lane]] = track = next(track_ids)
                name = _track_name(trace, category, place) + (f" ({lane + 1})" if lane else "")
                yield _Event("M", "thread_name", device + 1, track, {"name": name})
                yield _Event("M", "thread_sort_index", device + 1, track, {"sort_index": track})
        # A nanosecond is left off each slice, or rounding in the viewer could push it into the next.
        lengths_ns = np.maximum(end_ns - start_ns - 1, 0)
        columns = (records, devices + 1, tracks, start_ns / 1000, lengths_ns / 1000)
        for record, process, track, start, length in zip(*(c.tolist() for c in columns), strict=True):
            args = dict(zip(records.dtype.names or (), record, strict=True))
            yield _Event(
                "X", trace.operations[args["operation"]], process, track, args, category, start, length
            )


def _groups(devices: NDArray[np.int32], places: NDArray[np.int32]) -> list[NDArray[np.intp]]:
    """Groups the records' indices by device and place. A place is a CTA's SM or a transfer's target."""
    order = np.lexsort((places, devices))
    changes = np.flatnonzero(np.diff(devices[order]) | np.diff(places[order]))
    return np.split(order, changes + 1) if len(order) else []


def pack_lanes(starts: Floats, ends: Floats) -> Ints:
    """Returns a lane for each span, such that the spans of one lane may touch but never overlap.

    Each span takes the lowest lane that is free when it starts.
    """
    lanes = np.zeros(len(starts), np.int64)
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    order = np.lexsort((ends, starts))
    for index, start, end in zip(order.tolist(), starts[order].tolist(), ends[order].tolist(), strict=True):
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes[index] = lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (end, lane))
    return lanes


def _track_name(trace: Trace, category: str, place: int) -> str:
    if category == "transfer":
        return f"Link to {device_name(trace, place)}"
    return f"SM {place}" if category == "cta" else "Launches"
