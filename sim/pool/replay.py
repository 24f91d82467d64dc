"""Plays a stream of requests through a deployment in simulated time."""

import math
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TypeAlias

import numpy as np
import simpy

from ctaflow.sim.collector import collection_paused
from ctaflow.sim.pool.costs import Cost
from ctaflow.sim.pool.deployment import Deployment
from ctaflow.sim.pool.scheduler import Chunk, LoadBalancer, Request, Scheduler
from ctaflow.sim.pool.traffic import Arrivals, Prompt

_Process: TypeAlias = Generator[simpy.Event, None, None]

_TOKENS_AT_ONCE = 8192
"""A long prompt's small chunks are timed together up to this size, which speeds up a pipeline's replay."""


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What the requests of one replay met. Means and shares are of those that were served."""

    rate: float
    p50_us: float
    p99_us: float
    """A request that is too long never gets its token, so this is infinite if over 1% are."""
    mean_us: float
    queueing_us: float
    """The mean time from a request's arrival until its first step starts."""
    computing_us: float
    """The mean time from then until its last step ends."""
    too_long: float
    """The share of all requests that were refused."""
    served_tokens: float
    """The prompt tokens that were served, over the number of all requests."""
    cached_share: float
    """The share of the prompts' tokens that a cache held."""
    compute_rate: float
    """The rate at which steps like this replay's would leave the replicas no idle time."""
    network_rate: float
    """The rate at which shipping the KV cache would fill every GPU's network port."""


class Replica:
    """A SimPy process that runs the steps of its schedulers."""

    def __init__(self, env: simpy.Environment, deployment: Deployment) -> None:
        self._env, self._costs = env, deployment.model.costs
        budget, room = deployment.batch_tokens, deployment.room_tokens
        self.schedulers = [Scheduler(budget, room) for _ in range(self._costs.schedulers)]
        self.busy_us = 0.0
        shares = self._costs.stage_shares
        self._stages_free_us = [0.0] * len(shares)
        self._in_flight = deque([0.0] * len(shares), len(shares))
        """When each of the latest steps ends. Engines keep one step in flight for each stage."""
        self._reserve_us = self._full_reserve_us = deployment.reserve_us
        self._steps_at_once = _TOKENS_AT_ONCE // budget
        self._has_work, self._wake_up = False, env.event()
        env.process(self._run())

    def wake(self) -> None:
        if not (self._has_work or self._wake_up.triggered):
            self._wake_up.succeed()
        self._has_work = True

    def _run(self) -> _Process:
        env, schedulers = self._env, self.schedulers
        while True:
            start_us = env.now
            if not self._has_work:
                self._wake_up = env.event()
                yield self._wake_up
                self._reserve_us = min(self._reserve_us + env.now - start_us, self._full_reserve_us)
                continue
            count, steps, cost, last = self._next_steps()
            all_us = self._time_us(cost)
            end_us = self._through_stages(start_us, count, all_us, all_us * last.real / cost.real)
            for step in steps:
                for request, first, _ in step:
                    if first == request.cached:
                        request.started_us = start_us
                    request.finished_us = end_us
            held_us = max(self._stages_free_us[0], self._in_flight[0]) - start_us
            self.busy_us += held_us
            yield env.timeout(held_us)
            self._has_work = False
            for scheduler, step in zip(schedulers, steps, strict=True):
                scheduler.release(step)
                self._has_work |= scheduler.backlog > 0

    def _next_steps(self) -> tuple[int, list[list[Chunk]], Cost, Cost]:
        """Returns how many steps to run, each scheduler's chunks in them, their cost, and the last one's."""
        if len(self.schedulers) > 1:
            steps = [scheduler.schedule() for scheduler in self.schedulers]
            cost = self._costs.of_groups(steps)
            return 1, steps, cost, cost
        count, step = self.schedulers[0].schedule_several(self._steps_at_once)
        crowding = self._crowding(step) if self._costs.shares_gpu else 0
        if count == 1:
            cost = self._costs.of_step(step, crowding)
            return 1, [step], cost, cost
        (_, start, rows), size = step[0], self.schedulers[0].batch_tokens
        first, last = (self._costs.of_request(size, at, crowding) for at in (start, start + rows - size))
        return count, [step], count * (first + last) / 2, last

    def _crowding(self, step: Sequence[Chunk]) -> float:
        """Returns the share of the other stages that are busy during a step, as far as is known at its start.

        With S stages, a step that is k places ahead or behind is in flight for (S - k) / S of that time.
        """
        scheduler, stages = self.schedulers[0], len(self._in_flight)
        ahead = sum(end_us > self._env.now for end_us in self._in_flight)
        waiting = scheduler.backlog - min(sum(rows for _, _, rows in step), scheduler.batch_tokens)
        sides = min(ahead, stages - 1), min(waiting / scheduler.batch_tokens, stages - 1)
        return sum(count * (1 - (count + 1) / (2 * stages)) for count in sides) / (stages - 1)

    def _time_us(self, cost: Cost) -> float:
        """The GPUs are throttled once they have spent the reserve of energy that they gathered while idle."""
        if not (self._reserve_us and cost.imag > 0):
            return cost.real + cost.imag
        share = self._costs.stage_shares[0]
        spent_us = min(cost.imag * share, self._reserve_us)
        self._reserve_us -= spent_us
        return cost.real + cost.imag - spent_us / share

    def _through_stages(self, start_us: float, count: int, all_us: float, last_us: float) -> float:
        """Returns when the last of `count` steps ends, none of which is shorter than the one before.

        A stage takes a step once it has finished the step before, and the stage before has finished this one.
        """
        shares, free_us = self._costs.stage_shares, self._stages_free_us
        logits_us = self._costs.logits_us
        earlier_us, last_us = all_us - last_us - (count - 1) * logits_us, last_us - logits_us
        end_us = start_us + shares[0] * earlier_us
        free_us[-1] += (count - 1) * logits_us
        for stage, share in enumerate(shares):
            ready_us = free_us[stage] + share * earlier_us
            end_us = free_us[stage] = (end_us if end_us > ready_us else ready_us) + share * last_us
        end_us = free_us[-1] = end_us + logits_us
        for later in reversed(range(min(count, len(shares)))):
            self._in_flight.append(end_us - later * (shares[-1] * last_us + logits_us))
        return end_us


class Pool:
    """The router and the replicas of a deployment. `requests` has the stream's, once `env` has run."""

    def __init__(self, deployment: Deployment, stream: Arrivals, rate: float, *, once: bool = False) -> None:
        self.env, self._stream, self._gap_us = simpy.Environment(), stream, 1e6 / rate
        self._is_single_pass = once or not self._gap_us
        self.replicas = [Replica(self.env, deployment) for _ in range(deployment.replicas)]
        self._replica_of = {each: replica for replica in self.replicas for each in replica.schedulers}
        self._router = LoadBalancer.over([replica.schedulers for replica in self.replicas])
        self._longest = deployment.longest
        self.requests: list[Request] = []
        self.env.process(self._arrivals())

    def _arrivals(self) -> _Process:
        """Plays the stream as if it went on for ever, so that a queue which is left at its end counts too.

        The stream starts over, and its first requests are played again behind that queue, until the pool has
        caught up with the first pass. At an infinite rate all requests arrive at once, in a single pass.
        """
        prompts, backlogs = self._stream.prompts, list[int]()
        for is_second_pass in (False,) if self._is_single_pass else (False, True):
            for index, (gap, prompt) in enumerate(zip(self._stream.gaps, cycle(prompts))):
                if gap and self._gap_us:
                    yield self.env.timeout(gap * self._gap_us)
                backlog = sum([scheduler.backlog for scheduler in self._router.schedulers])
                if is_second_pass and backlog <= backlogs[index]:
                    return
                if prompt.prefix and index % len(prompts) == 0:  # A repeat stands for other users' prompts.
                    self._router.forget_prefixes()
                if is_second_pass:
                    self.requests[index] = self._submit(prompt)
                else:
                    self.requests.append(self._submit(prompt))
                    backlogs.append(backlog)

    def _submit(self, prompt: Prompt) -> Request:
        request = Request(prompt, self.env.now)
        if prompt.tokens <= self._longest:
            self._replica_of[self._router.route(request)].wake()
        return request


@collection_paused()  # A collection would walk every request, again and again.
def replay(deployment: Deployment, stream: Arrivals, rate: float, *, once: bool = False) -> Replay:
    """Plays the stream at so many requests a second. An infinite rate finds the most that can be computed.

    With `once`, the pool starts idle and the stream ends, as in a measurement.
    """
    pool = Pool(deployment, stream, rate, once=once)
    pool.env.run()
    busy_us = sum(replica.busy_us for replica in pool.replicas) / deployment.replicas
    return summary(deployment, pool.requests, rate, busy_us)


def summary(deployment: Deployment, requests: Sequence[Request], rate: float, busy_us: float) -> Replay:
    """Sums up the requests of a replay, in which the mean replica could take no other step for `busy_us`."""
    table = np.array(
        [(r.arrived_us, r.started_us, r.finished_us, r.prompt.tokens, r.cached) for r in requests]
    )
    arrived_us, started_us, finished_us, tokens, cached = table.T
    case = deployment.case
    times_us = finished_us - arrived_us
    if case.timing.launch == "served":  # An engine's own time for a request delays it, but holds up no step.
        times_us += case.system.launch.engine_own_us(tokens)
    p50_us, p99_us = np.quantile(times_us, (0.5, 0.99), method="inverted_cdf").tolist()
    served = np.isfinite(times_us)
    any_served, served_tokens = bool(served.any()), float(tokens[served].sum())
    graph = case.workload.graph
    shipped_gb = (
        served_tokens * graph.cache_bytes_per_token + int(served.sum()) * graph.state_bytes_per_request
    ) / 1e9
    port_s = shipped_gb / (deployment.gpus * case.system.node.network_gb_s)
    return Replay(
        rate=rate,
        p50_us=p50_us,
        p99_us=p99_us,
        mean_us=float(times_us[served].mean()) if any_served else math.inf,
        queueing_us=float((started_us - arrived_us)[served].mean()) if any_served else math.inf,
        computing_us=float((finished_us[served] - started_us[served]).mean()) if any_served else math.inf,
        too_long=1 - float(served.mean()),
        served_tokens=served_tokens / len(requests),
        cached_share=float(cached.sum()) / max(served_tokens, 1),
        compute_rate=len(requests) / busy_us * 1e6 if any_served else math.inf,
        network_rate=len(requests) / port_s if any_served else math.inf,
    )
