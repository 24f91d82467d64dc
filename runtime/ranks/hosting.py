"""Calls an object in the same way whether it lives in this process or in every rank."""

import weakref
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from ctaflow.runtime.ranks.caller import Ranks
from ctaflow.runtime.ranks.channel import Request
from ctaflow.runtime.ranks.world import Progress

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")
P = ParamSpec("P")


class Hosted(Protocol[T_co]):
    def call(self, function: Callable[Concatenate[T_co, P], R], /, *arguments: P.args, **_: P.kwargs) -> R:
        """Calls the function on the object, with positional arguments. It returns rank 0's result."""


class Local(Generic[T]):
    def __init__(self, subject: T) -> None:
        self.subject = subject

    def call(self, function: Callable[Concatenate[T, P], R], /, *arguments: P.args, **_: P.kwargs) -> R:
        return function(self.subject, *arguments, **_)

    post = call


class Remote(Generic[T]):
    """Has every rank make an object by `make(world)`, and keep it for as long as this one lives.

    `run_s` is how long a run may take, and `answer` answers the ranks' questions. The caller calls `beside`
    while the ranks make the object, to take part in their first allocations.
    """

    def __init__(
        self,
        ranks: Ranks,
        make: Callable[[Any], T],
        *,
        run_s: float = 0,
        answer: Callable[[Any], object] | None = None,
        progress: Progress | None = None,
        beside: Callable[[], object] = lambda: None,
    ) -> None:
        self.ranks, self.run_s, self._answer, self._number = ranks, run_s, answer, next(ranks.numbers)
        with ranks.talking(run_s, answer, progress):
            ranks.send(Request(0, make, keep_as=self._number))
            beside()
            ranks.results()
        weakref.finalize(self, ranks.drop, self._number).atexit = False

    def call(self, function: Callable[Concatenate[T, P], R], /, *arguments: P.args, **_: P.kwargs) -> R:
        with self.ranks.talking(self.run_s, self._answer):
            self.ranks.send(Request(self._number, function, arguments))
            first: R = self.ranks.results()[0]
        return first

    def post(
        self, function: Callable[Concatenate[T, P], object], /, *arguments: P.args, **_: P.kwargs
    ) -> None:
        """Like `call`, but it doesn't wait. The function must not talk to the caller or to other ranks."""
        with self.ranks.talking():
            self.ranks.send(Request(self._number, function, arguments, answers=False))
