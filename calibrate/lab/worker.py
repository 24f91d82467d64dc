"""A process that runs calls for its parent, and that the parent can end with everything it has started.

A hung kernel can't be stopped from inside its process, and a fault ruins that process's CUDA context. A pool
of workers would not do: it waits for a process that is stuck in the driver, and it misses orphans and
daemons. Those are found here by a mark in their environment.
"""

import ctypes
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ctaflow.sim.errors import CtaflowError, HardwareError, InputError

MARK = "CTAFLOW_LAB_WORKER"
"""The environment variable that tells a worker and its descendants from all other processes."""
_GRACE_S = 3.0
"""How long processes get to end by themselves, so that ranks can stop their MPS daemon."""
_DYING_S = 4.0
"""How long to wait for killed processes. One that is stuck in the driver must not hold the parent."""
_SHORTEST_WAIT_S = 0.2
_STDERR = 2
_PR_SET_PDEATHSIG = 1


class DeadlineError(CtaflowError):
    """A call had not ended at its deadline."""


class Worker:
    """Runs one call at a time in a child process, which starts when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._mark = secrets.token_hex(8)
        self._is_busy = False

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """Returns the function's result. A failure raises CtaflowError, and a late call DeadlineError."""
        deadline_s = time.monotonic() + seconds
        self.send(function, deadline_s)
        return self.receive(deadline_s)

    def start(self) -> None:
        if self._process:
            return
        self._socket, theirs = socket.socketpair()
        self._channel = self._socket.makefile("rb")
        # -P and the path give the child this process's packages, and nothing from the working folder.
        path = os.pathsep.join(filter(None, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": path, MARK: self._mark},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # A library's chatter must not get into the parent's JSON.
                start_new_session=True,  # Ctrl-C then reaches only the parent.
            )

    def send(self, function: Callable[[], Any], deadline_s: float) -> None:
        """Starts a call. `deadline_s` is a reading of `time.monotonic`."""
        self.start()
        self._is_busy = True
        self._exchange(lambda: self._socket.sendall(pickle.dumps(function)), deadline_s)

    def receive(self, deadline_s: float) -> Any:
        """Waits for the result of the call that `send` started."""
        failure, result = self._exchange(lambda: pickle.load(self._channel), deadline_s)
        self._is_busy = False
        if failure:
            raise failure
        return result

    def stop(self) -> None:
        """Ends the worker and its descendants. The next call starts a new worker."""
        if not (process := self._process):
            return
        try:
            with suppress(OSError):  # Some kernels refuse this once the worker's end has closed.
                self._socket.shutdown(socket.SHUT_RDWR)
            if not self._is_busy:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_S)
            process.kill()
            self._outlast(_GRACE_S, lambda pid: None)
        finally:  # A second Ctrl-C only shortens the grace.
            process.kill()
            self._outlast(_DYING_S, lambda pid: os.kill(pid, signal.SIGKILL))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
            self._channel.close()
            self._socket.close()
            self._process, self._is_busy = None, False

    def _exchange(self, transfer: Callable[[], Any], deadline_s: float) -> Any:
        self._socket.settimeout(max(deadline_s - time.monotonic(), _SHORTEST_WAIT_S))
        try:
            return transfer()
        except TimeoutError:
            raise DeadlineError("it had not ended in its time") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise CtaflowError(f"its process {self._fate()}") from None

    def _fate(self) -> str:
        assert self._process is not None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)
        if (status := self._process.returncode) is None:
            return "stopped answering"
        return f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"

    def _outlast(self, seconds: float, act: Callable[[int], None]) -> None:
        """Waits until no marked process is left, or for `seconds`, and keeps calling `act` on those left."""
        deadline_s = time.monotonic() + seconds
        while (left := self._marked()) and time.monotonic() < deadline_s:
            for pid in left:
                with suppress(OSError):
                    act(pid)
            time.sleep(0.02)

    def _marked(self) -> list[int]:
        found, entry = [], f"{MARK}={self._mark}".encode()
        for process in Path("/proc").iterdir():
            with suppress(OSError):  # The process has ended, or is another user's.
                if process.name.isdigit() and entry in (process / "environ").read_bytes():
                    found.append(int(process.name))
        return found


def _serve(descriptor: int) -> None:
    # The kernel sends this signal when the parent dies, even if a hung call holds Python's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError), socket.socket(fileno=descriptor).makefile("rwb") as channel:
        while True:
            pickle.dump(_outcome(pickle.load(channel)), channel)
            channel.flush()


def _outcome(function: Callable[[], Any]) -> tuple[CtaflowError | None, Any]:
    """Returns a failure or a result. The failure has a plain class, as not every exception can be pickled."""
    try:
        return None, function()
    except CtaflowError as error:
        kind = next(each for each in (InputError, HardwareError, CtaflowError) if isinstance(error, each))
        return kind(str(error)), None
    except Exception as error:
        traceback.print_exc()
        return CtaflowError(f"{type(error).__name__}: {error}"), None


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
