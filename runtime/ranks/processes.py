"""Starts and ends the ranks' processes, and says which of them failed and why."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping, Sequence

from ctaflow.runtime.ranks.channel import Channel
from ctaflow.runtime.ranks.lifeline import keep_from_forks
from ctaflow.runtime.ranks.mps import MpsDaemon
from ctaflow.sim.errors import CtaflowError, InputError, RankError, StallError
from ctaflow.sim.hardware.device import Device

_EXIT_S = 30.0
"""How long a killed process may take to give back its memory."""
_NCCL_ON_ONE_HOST = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}
"""The settings that keep NCCL off the network. Between GPUs, its data travels by peer access."""


class RankProcesses:
    """A process for each device. They run a module of their own, and so never the caller's script."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices, self._lock, self._pid = devices, threading.RLock(), os.getpid()
        self._mps = MpsDaemon() if devices[0].partition else None
        self.channels: list[Channel] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._ended_alone: list[int] | None = None
        self._hung: Collection[int] = ()
        for rank in range(len(devices)):
            self._start(rank)

    @property
    def take_turns(self) -> bool:
        """Whether the ranks share one GPU without MPS."""
        return self._mps is not None and not self._mps.environment

    @property
    def are_running(self) -> bool:
        return all(process.poll() is None for process in self._processes)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def _start(self, rank: int) -> None:
        environment = os.environ | _NCCL_ON_ONE_HOST | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment.pop("NCCL_COMM_ID", None)
        if self._mps:
            # NCCL refuses two ranks on one GPU of one host. As separate hosts, they talk through loopback.
            environment |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_MAX_NCHANNELS": "2"}
            # The clients of MPS share the GPU's hardware queues.
            environment |= self._mps.environment | {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ctaflow.runtime.ranks", str(rank), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # Libraries print there, and the caller's own output may be JSON.
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the caller, which then ends the ranks.
            )
        keep_from_forks(ours, process.stdin)
        self.channels.append(Channel(ours))
        self._processes.append(process)

    def kill(self, *, hung: Collection[int] = (), lost: int | None = None) -> None:
        """Ends all ranks. `hung` stopped answering, and `lost` closed its socket. Any thread may call it."""
        with self._lock:
            if self._ended_alone is not None or os.getpid() != self._pid:
                return
            ended = [r for r, each in enumerate(self._processes) if r == lost or each.poll() is not None]
            self._ended_alone, self._hung = ended, hung
            for process in self._processes:
                process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in self._processes:
                    process.communicate(timeout=_EXIT_S)
                if self._mps:
                    self._mps.end(_EXIT_S)

    def failure(self, errors: Mapping[int, CtaflowError]) -> CtaflowError:
        """Returns the error that best explains why the ranks were killed, given those that they reported.

        A rank that dies or hangs makes its peers stall, so a stall is the last cause to be named.
        """
        if dead := [rank for rank in self._ended_alone or () if rank not in errors]:
            return RankError(f"{self._name(dead[0])} died {_how(self._processes[dead[0]].returncode)}")
        rank = min(errors, key=lambda each: isinstance(errors[each], StallError), default=None)
        if self._hung and (rank is None or isinstance(errors[rank], StallError)):
            return StallError(f"{' and '.join(map(self._name, self._hung))} hung, so all ranks were ended")
        if rank is None:
            return RankError("the ranks were ended by an interrupt; prepare the case again")
        if not isinstance(error := errors[rank], InputError):
            error.args = (f"{self._name(rank)}: {error}",)
        return error

    def _name(self, rank: int) -> str:
        device = self._devices[rank]
        return f"rank {rank} ({'a partition of ' * device.partition}GPU {device.gpu})"


def _how(status: int | None) -> str:
    if status is None or status >= 0:
        return f"with exit status {status}"
    hint = ", as a process does when the host runs out of memory" * (-status == signal.SIGKILL)
    return f"of {signal.Signals(-status).name}{hint}"
