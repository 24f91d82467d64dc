"""Sends Python objects and file descriptors between the caller and one rank."""

import io
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import cloudpickle

from ctaflow.runtime.cuda.handles import Descriptor

_LENGTH = struct.Struct("Q")
_MOST_DESCRIPTORS = 253
"""The most descriptors that Linux passes in one message."""


class Request(NamedTuple):
    """Asks a rank to call `function` on one of its objects, which are numbered. Number 0 is its World."""

    subject: int
    function: Callable[..., Any] | None
    """None asks the rank to drop the object."""
    arguments: tuple[Any, ...] = ()
    keep_as: int | None = None
    """The number under which the rank keeps the result, instead of sending it."""
    answers: bool = True


class Reply(NamedTuple):
    """What a rank tells the caller. After `gather` and `question`, it waits for an answer."""

    kind: Literal["result", "error", "gather", "question", "progress"]
    value: Any = None


class Message(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickled value, with its file descriptors set aside. It can be sent to any number of ranks.

    cloudpickle also takes the functions of a notebook or a script, such as a user's `reference`.
    """

    def __init__(self, value: object) -> None:
        self.body, self.descriptors = io.BytesIO(), list[Descriptor]()
        super().__init__(self.body)
        self.dump(value)

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Descriptor):
            return None
        self.descriptors.append(value)
        return len(self.descriptors) - 1


class _Unpickler(pickle.Unpickler):
    descriptors: list[Descriptor]

    def persistent_load(self, index: int) -> Descriptor:
        return self.descriptors[index]


class Channel:
    """One end of a pair of sockets. If the other end has closed, its methods raise OSError or EOFError."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message) -> None:
        body, numbers = message.body.getvalue(), [each.number for each in message.descriptors]
        socket.send_fds(self.socket, [_LENGTH.pack(len(body))], numbers)
        self.socket.sendall(body)

    def receive(self) -> Any:
        header, numbers, _, _ = socket.recv_fds(self.socket, _LENGTH.size, _MOST_DESCRIPTORS)
        descriptors = [Descriptor(number) for number in numbers]
        (length,) = _LENGTH.unpack(header + self._read(_LENGTH.size - len(header)))
        unpickler = _Unpickler(io.BytesIO(self._read(length)))
        unpickler.descriptors = descriptors
        return unpickler.load()

    def _read(self, length: int) -> bytearray:
        rest = memoryview(data := bytearray(length))
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data
