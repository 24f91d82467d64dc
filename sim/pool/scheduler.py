"""Decides where each request goes, and what each step computes. It knows neither time nor costs.

Whatever runs the steps hands each request to `LoadBalancer.route`. It then takes steps from
`Scheduler.schedule`, and reports each to `Scheduler.release` when the replica can start another.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ctaflow.sim.pool.prefixes import PrefixCache
from ctaflow.sim.pool.traffic import Prompt


@dataclass(slots=True)
class Request:
    prompt: Prompt
    arrived_us: float
    cached: int = 0
    """The tokens that its replica's cache held."""
    scheduled: int = 0
    """The tokens that are cached, or have been put into a step."""
    started_us: float = float("inf")
    finished_us: float = float("inf")


Chunk: TypeAlias = tuple[Request, int, int]
"""A request's part of a step: the request, the position of its first new token, and how many it has."""


class Scheduler:
    """Fills each step up to a budget of tokens, first come first served, and cuts long prompts into chunks.

    A replica has one scheduler or, under data-parallel attention, one for each of its groups.
    """

    def __init__(self, batch_tokens: int, room_tokens: int) -> None:
        self.batch_tokens, self.cache = batch_tokens, PrefixCache(room_tokens)
        self.waiting: deque[Request] = deque()
        self.backlog = 0
        """The tokens that are waiting, or are in a step that hasn't been released."""

    def add(self, request: Request, cached: int) -> None:
        """Queues a request. Its prefix enters the cache now, as every later request is served after it."""
        request.cached = request.scheduled = cached
        self.cache.store(request.prompt.prefix)
        self.waiting.append(request)
        self.backlog += request.prompt.tokens - cached

    def schedule(self) -> list[Chunk]:
        """Returns the next step, which is empty if nothing is waiting."""
        step, budget, waiting = [], self.batch_tokens, self.waiting
        while waiting and budget:
            request = waiting[0]
            rows = request.prompt.tokens - request.scheduled
            if rows > budget:
                rows = budget
            else:
                waiting.popleft()
            step.append((request, request.scheduled, rows))
            request.scheduled += rows
            budget -= rows
        return step

    def schedule_several(self, most: int) -> tuple[int, list[Chunk]]:
        """Like `schedule`, but takes up to `most` steps at once if the middle of one prompt fills them all.

        Returns the number of steps, and their chunks joined into one. No later arrival could change them.
        """
        if most > 1 and self.waiting:
            request = self.waiting[0]
            count = min((request.prompt.tokens - request.scheduled - 1) // self.batch_tokens, most)
            if count > 1:
                first, rows = request.scheduled, count * self.batch_tokens
                request.scheduled += rows
                return count, [(request, first, rows)]
        return 1, self.schedule()

    def release(self, step: Sequence[Chunk]) -> None:
        for _, _, rows in step:
            self.backlog -= rows


class LoadBalancer:
    """Sends a request where the fewest tokens stand between it and its first token.

    Those are the scheduler's backlog and the request's own uncached tokens, so a replica that has the prefix
    is preferred until its queue outweighs that. Equal schedulers take turns.
    """

    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self.schedulers = list(schedulers)

    @classmethod
    def over(cls, replicas: Sequence[Sequence[Scheduler]]) -> "LoadBalancer":
        """Returns a router for each replica's schedulers, whose first requests go to different replicas."""
        return cls([scheduler for turn in zip(*replicas, strict=True) for scheduler in turn])

    def forget_prefixes(self) -> None:
        for scheduler in self.schedulers:
            scheduler.cache.clear()

    def route(self, request: Request) -> Scheduler:
        best, best_cached, least = self.schedulers[0], 0, float("inf")
        for scheduler in self.schedulers:
            cached = request.prompt.cached_in(scheduler.cache)
            if scheduler.backlog - cached < least:
                best, best_cached, least = scheduler, cached, scheduler.backlog - cached
        if best.cache.has_evicted and self.schedulers[0].cache.is_empty:
            # A prefix that all requests share would keep them in one cache, while others have room.
            best, best_cached = self.schedulers[0], request.prompt.cached
        best.add(request, best_cached)
        self.schedulers.remove(best)
        self.schedulers.append(best)
        return best
