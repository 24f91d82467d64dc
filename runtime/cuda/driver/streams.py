"""Orders work on a GPU with streams, events and graphs, and lets the host wait for it."""

import time
from collections.abc import Callable, Sequence

from ctaflow.runtime.cuda.driver.gpus import GpuCalls
from ctaflow.runtime.cuda.handles import Enqueue, Event, Flag, Partition, Stream
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.errors import GpuFaultError, StallError

WAIT_S = 60.0
"""How long the host waits for a stream unless it is told otherwise."""
_SPIN_S, _NAP = 0.1, 0.002
"""The host spins for this long, and then naps for this share of the time that it has waited."""


class StreamCalls(GpuCalls):
    def stream(self, gpu: int, partition: Partition | None = None, *, urgent: bool = False) -> Stream:
        """Creates a stream that doesn't wait for the default one. It is never destroyed, so reuse it.

        On a whole GPU, an `urgent` stream has the highest priority, so its CTAs get free SMs first.
        """
        flags = self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        if partition is None:
            priority = self._call_on(gpu, "cuCtxGetStreamPriorityRange")[1] if urgent else 0
            return Stream(gpu, int(self._call_on(gpu, "cuStreamCreateWithPriority", flags, priority)))
        return Stream(gpu, int(self._call_on(gpu, "cuGreenCtxStreamCreate", partition.handle, flags, 0)))

    def event(self, gpu: int, *, timed: bool = False) -> Event:
        flags = 0 if timed else self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        event = Event(gpu, int(self._call_on(gpu, "cuEventCreate", flags)))
        self._release_with(event, gpu, "cuEventDestroy", event.handle)
        return event

    def record(self, stream: Stream, event: Event, *, external: bool = False) -> None:
        """Records the event. In a capture, `external` makes the record visible outside the graph."""
        self._call_on(stream.gpu, "cuEventRecordWithFlags", event.handle, stream.handle, int(external))

    def wait_event(self, stream: Stream, event: Event, *, external: bool = False) -> None:
        """Makes the stream wait for the event. In a capture, `external` waits for a record made outside."""
        self._call_on(stream.gpu, "cuStreamWaitEvent", stream.handle, event.handle, int(external))

    def wait_value(self, stream: Stream, address: int, value: int) -> None:
        """Holds the stream until the 32-bit word reaches `value`, counting cyclically. It has no deadline."""
        self._call_on(stream.gpu, "cuStreamWaitValue32", stream.handle, address, value, 0)

    def write_value(self, stream: Stream, address: int, value: int) -> None:
        self._call_on(stream.gpu, "cuStreamWriteValue32", stream.handle, address, value, 0)

    def signal(self, stream: Stream, raised: Sequence[Flag], awaited: Sequence[Flag] = ()) -> Enqueue:
        """Prepares one command that writes some flags, and then holds the stream until others are reached.

        It needs no SM, and has no deadline. The stream's earlier writes are visible before the flags are.
        """
        cu, commands = self._cu, []
        for index, flag in enumerate((*raised, *awaited)):
            command, writes = cu.CUstreamBatchMemOpParams(), index < len(raised)
            fields = command.writeValue if writes else command.waitValue
            kind = f"CU_STREAM_MEM_OP_{'WRITE' if writes else 'WAIT'}_VALUE_32"
            fields.operation = getattr(cu.CUstreamBatchMemOpType, kind)
            fields.address, fields.value = flag.address, flag.value % 2**32
            commands.append(command)
        call = self.call, "cuStreamBatchMemOp", stream.handle, len(commands), commands, 0
        return self.bind(stream.gpu, *call)

    def has_passed(self, event: Event) -> bool:
        """Whether the work ahead of the event's last record has ended. It never waits."""
        (status,) = self._cu.cuEventQuery(event.handle)
        if status and status.name != "CUDA_ERROR_NOT_READY":
            raise GpuFaultError(f"GPU {event.gpu} failed with {status.name}; restart the process to use it")
        return not status

    def elapsed_us(self, start: Event, stop: Event) -> float:
        return float(self._call_on(start.gpu, "cuEventElapsedTime", start.handle, stop.handle)) * 1000

    def wait(self, stream: Stream, deadline_s: float = WAIT_S) -> None:
        """Blocks the host until the stream is idle."""
        began = time.monotonic()
        with self.on(stream.gpu):
            while (status := self._cu.cuStreamQuery(stream.handle)[0]).name == "CUDA_ERROR_NOT_READY":
                waited_s = time.monotonic() - began
                if waited_s > deadline_s:
                    raise StallError(f"GPU {stream.gpu} was still at work after {deadline_s:g} s")
                if waited_s > _SPIN_S:
                    time.sleep(waited_s * _NAP)
        if status:
            raise GpuFaultError(f"GPU {stream.gpu} failed with {status.name}; restart the process to use it")

    def capture(self, stream: Stream, work: Enqueue) -> Callable[[int], None]:
        """Makes a graph of what `work` puts on the stream, and on streams that it forks and joins.

        The result launches the graph on the stream whose handle it is given.
        """
        mode = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.on(stream.gpu), collection_paused():
            self.call("cuStreamBeginCapture", stream.handle, mode)
            try:
                work()
            except BaseException:
                self._cu.cuStreamEndCapture(stream.handle)
                raise
            graph = self.call("cuStreamEndCapture", stream.handle)
            executable = int(self.call("cuGraphInstantiate", graph, 0))
            self.call("cuGraphDestroy", graph)
            self.call("cuGraphUpload", executable, stream.handle)
        replay = self.bind(stream.gpu, self.cupy.cuda.runtime.graphLaunch, executable)
        replay.keeps_alive = work  # type: ignore[attr-defined]  # It owns the memory that the graph uses.
        self._release_with(replay, stream.gpu, "cuGraphExecDestroy", executable)
        return replay
