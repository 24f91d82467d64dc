"""Ties the ranks' lives to their caller's, by a pipe to each of which only the caller holds the other end."""

import fcntl
import os
import signal
import sys
import weakref
from typing import Any

_callers_own: weakref.WeakSet[Any] = weakref.WeakSet()


def die_with_caller() -> None:
    """Has the kernel kill this process once its standard input closes, even if it is stuck in a library."""
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def keep_from_forks(*ends: Any) -> None:
    """Has these pipes or sockets closed in any child that the caller forks, which may outlive it."""
    _callers_own.update(ends)


def _close_in_child() -> None:
    for end in _callers_own:
        end.close()


os.register_at_fork(after_in_child=_close_in_child)
