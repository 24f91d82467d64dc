"""The program that a rank runs. It keeps the objects that the caller has it make, and calls them."""

import gc
import os
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.ranks.channel import Channel, Message, Reply, Request
from ctaflow.runtime.ranks.lifeline import die_with_caller
from ctaflow.runtime.ranks.world import SharedWorld
from ctaflow.sim.errors import CtaflowError, RankError
from ctaflow.sim.hardware.device import Device

T = TypeVar("T")

_PROGRESS_EVERY_S = 0.25


class RankWorld(SharedWorld):
    """A rank's World. All that it says to other ranks passes through the caller."""

    def __init__(self, driver: Driver, devices: Sequence[Device], rank: int, channel: Channel) -> None:
        super().__init__(driver, devices)
        self.rank, self._channel, self._told_at_s = rank, channel, 0.0
        driver.home_gpu = self.gpu

    def gather(self, value: T) -> list[T]:
        self._channel.send(Message(Reply("gather", value)))
        return list(self._channel.receive())

    def ask(self, question: object) -> Any:
        """Returns the caller's answer, such as a slice of weights that only the caller holds."""
        self._channel.send(Message(Reply("question", question)))
        return self._channel.receive()

    def progress(self, done: int = 0, total: int = 0) -> None:
        if (now_s := time.monotonic()) > self._told_at_s + _PROGRESS_EVERY_S:
            self._told_at_s = now_s
            self._channel.send(Message(Reply("progress", (done, total))))


def main() -> NoReturn:
    """Serves the caller until it goes away. Any error ends the rank, as its peers may be waiting for it."""
    die_with_caller()
    rank, channel = int(sys.argv[1]), Channel(socket.socket(fileno=int(sys.argv[2])))
    try:
        driver, devices = channel.receive()
        objects = {0: RankWorld(driver, devices, rank, channel)}
        while True:
            _serve(channel, objects, channel.receive())
    except EOFError:
        pass
    except CtaflowError as error:
        channel.send(Message(Reply("error", error)))
    except Exception as error:
        failure = RankError(f"{type(error).__name__}: {error}")
        failure.add_note(traceback.format_exc())
        channel.send(Message(Reply("error", failure)))
    finally:
        os._exit(1)  # An orderly exit would free memory, which waits for kernels that may never end.


def _serve(channel: Channel, objects: dict[int, Any], request: Request) -> None:
    if request.function is None:
        del objects[request.subject]
        gc.collect()
        return
    result = request.function(objects[request.subject], *request.arguments)
    if request.keep_as is not None:
        objects[request.keep_as], result = result, None
    if request.answers:
        channel.send(Message(Reply("result", result)))
